#pragma once

#include <chrono>

#include "tests/cuda/sparse/row_cases.h"

/// Rates count only the bytes that the work must move, read and written, as the copy's does.
namespace tugline::gpu::checks {

/// On a GPU, far more than its L2 cache holds.
constexpr size_t kBenchBytes = size_t{1} << (kOnGpu ? 30 : 22);

/// The median of several timings, each long enough to hide the wait at its end.
template <class Work>
double bytes_a_second(size_t bytes, const Work& work) {
  constexpr int kCalls = 10;
  std::vector<double> seconds(7);
  work();
  drain();
  for (double& each : seconds) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < kCalls; ++call) work();
    drain();
    each = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(seconds.begin(), seconds.end());
  return static_cast<double>(bytes) * kCalls / seconds[seconds.size() / 2];
}

/// A random half of the rows, each once, so that no cache helps.
template <class Rule>
void bench_rule(const char* name, Optimizer optimizer, int dim, double copy_rate) {
  const int width = Rule::visible(dim);
  const size_t visible = width * sizeof(float);
  const size_t stored = Rule::stored(dim) * sizeof(float);
  const size_t count = kBenchBytes / stored / 2;
  const Cache<Rule> cache(optimizer, dim, 2 * count);
  const OwnQueue queue(count);
  const Array<uint32_t> indices(distinct_rows(count, 2 * count));
  const Array<float> out(count * width), gradients(Floats(count * width, 1));
  const auto report = [&](const char* kernel, size_t bytes_for_a_row, const auto& work) {
    const double rate = bytes_a_second(count * (sizeof(uint32_t) + bytes_for_a_row), work);
    std::printf("%-6s %-10s dim %-3d %8.1f GB/s, %3.0f%% of the copy\n", kernel, name, dim,
                rate / 1e9, 100 * rate / copy_rate);
  };
  report("gather", 2 * visible, [&] { read_rows(queue, cache.rows, indices, count, out); });
  if (visible == stored) {
    const Bags bags{indices, count, nullptr, count, false, width};
    report("pool", 2 * visible, [&] { pool(queue, bags, cache.rows.values, out); });
  }
  report("update", visible + 2 * stored,
         [&] { update_rows(queue, cache.rows, indices, count, gradients); });
}

inline double copy_rate() {
  const Array<char> from(kBenchBytes), to(kBenchBytes);
  return bytes_a_second(2 * kBenchBytes, [&] { copy(to, from, kBenchBytes); });
}

inline void bench() {
  const double rate = copy_rate();
  std::printf("a copy within the device: %.1f GB/s\n", rate / 1e9);
  for (const int dim : {8, 16, 64}) {
    bench_rule<SgdRule>("sgd", Optimizer::kSgd, dim, rate);
    bench_rule<AdagradRule>("adagrad", Optimizer::kAdagrad, dim, rate);
    bench_rule<AdamRule>("adam", Optimizer::kAdam, dim, rate);
    bench_rule<ShowClickRule>("show_click", Optimizer::kShowClick, dim, rate);
  }
}

}  // namespace tugline::gpu::checks
