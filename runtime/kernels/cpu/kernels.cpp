#define TUGLINE_SIMD_WIDTH 4
#define TUGLINE_SIMD_NAMESPACE baseline
#define TUGLINE_SIMD_TARGET "sse2"

#include <ATen/Version.h>

#include "runtime/kernels/cpu/all_kernels.h"

namespace tugline::cpu {

const Kernels& avx2_kernels();
const Kernels& avx512_kernels();

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> all{&baseline::kKernels};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    all.push_back(&avx2_kernels());
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    all.push_back(&avx512_kernels());
#endif
  return all;
}

const Kernels& kernels() {
  static const Kernels& widest = []() -> const Kernels& {
    const std::string capability = at::get_cpu_capability();
    const int64_t limit = capability == "AVX512" ? 16 : capability == "AVX2" ? 8 : 4;
    std::vector<const Kernels*> all = runnable_kernels();
    while (all.back()->simd_width > limit) all.pop_back();
    return *all.back();
  }();
  return widest;
}

}  // namespace tugline::cpu
