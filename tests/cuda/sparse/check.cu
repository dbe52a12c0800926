// Checks every sparse kernel against a plain reference. It needs nothing but nvcc. From the root:
//
//   nvcc -std=c++17 -O2 --fmad=false -arch=sm_80 -I. tests/cuda/sparse/check.cu -o sparse_check
//
// Built with `g++ -x c++ -ffp-contract=off`, it runs the same kernels and cases on the host.
// It exits with 0 if all passed, 1 if any failed, and 77 if there is no GPU.
// With --bench it times reading, pooling and updating rows instead.
#include "cuda/sparse/kernels.cu"
#include "tests/cuda/sparse/bag_cases.h"
#include "tests/cuda/sparse/bench.h"
#include "tests/cuda/sparse/row_cases.h"
#include "tests/cuda/sparse/step_cases.h"

namespace tugline::gpu::checks {
namespace {

constexpr int kPassed = 0;
constexpr int kFailed = 1;
constexpr int kSkipped = 77;

bool passes(const char* name, void (*check)()) {
  try {
    generator().seed(kSeed);
    check();
    drain();
    std::printf("passed: %s\n", name);
    return true;
  } catch (const std::exception& error) {
    std::printf("FAILED: %s: %s\n", name, error.what());
    return false;
  }
}

bool all_pass() {
  const std::pair<const char*, void (*)()> cases[] = {
      {"rows are read", check_read_rows},
      {"bags are pooled", check_pool},
      {"a bag's gradient reaches its rows in order", check_unpool},
      {"duplicate gradients are merged in order", check_merge},
      {"runs of every length and start are summed once", check_run_lengths},
      {"shows and clicks are counted", check_count_shows},
      {"sgd updates rows", [] { check_update<SgdRule>(Optimizer::kSgd); }},
      {"adagrad updates rows", [] { check_update<AdagradRule>(Optimizer::kAdagrad); }},
      {"adam updates rows", [] { check_update<AdamRule>(Optimizer::kAdam); }},
      {"show_click updates rows", [] { check_update<ShowClickRule>(Optimizer::kShowClick); }},
      {"show_click gives the worked example", check_worked_example},
      {"weighted scores fill their buckets, repeatably", check_scores},
      {"the first NaN is named", check_nan},
      {"a recorded step is replayed on padded batches", check_replayed_step},
      {"a pass's bytes cover its arrays", check_pass_bytes},
      {"wrong sizes are refused", check_refusals}};
  bool passed = true;
  for (const auto& [name, check] : cases) passed &= passes(name, check);
  return passed;
}

int run(int count, char** arguments) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const bool benches = count == 2 && std::strcmp(arguments[1], "--bench") == 0;
  if (count > 1 && !benches) {
    std::fprintf(stderr, "usage: %s [--bench]\n", arguments[0]);
    return kFailed;
  }
  if (const char* reason = why_no_device()) {
    std::printf("skipped: the sparse kernels need a GPU: %s\n", reason);
    return kSkipped;
  }
  if (!passes("the device opens", open_device)) return kFailed;
  return (benches ? passes("the benchmarks ran", bench) : all_pass()) ? kPassed : kFailed;
}

}  // namespace
}  // namespace tugline::gpu::checks

int main(int count, char** arguments) { return tugline::gpu::checks::run(count, arguments); }
