#define TUGLINE_LANES 4
#define TUGLINE_LANES_NAME baseline
#define TUGLINE_LANES_TARGET "sse2"

#include "runtime/vector/all_kernels.h"

namespace tugline::vector {

const Kernels& avx2_kernels();
const Kernels& avx512_kernels();

const Kernels& kernels() {
#ifdef __x86_64__
  // NOLINTBEGIN(readability-implicit-bool-conversion): GCC's builtin gives an int.
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    return avx512_kernels();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2_kernels();
    // NOLINTEND(readability-implicit-bool-conversion)
#endif
  return baseline::kKernels;
}

}  // namespace tugline::vector
