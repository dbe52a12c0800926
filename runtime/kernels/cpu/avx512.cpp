#define TUGLINE_SIMD_WIDTH 16
#define TUGLINE_SIMD_NAMESPACE avx512
#define TUGLINE_SIMD_TARGET "avx2,fma,f16c,avx512f,avx512vl,avx512dq"

#include "runtime/kernels/cpu/all_kernels.h"

namespace tugline::cpu {

const Kernels& avx512_kernels() { return avx512::kKernels; }

}  // namespace tugline::cpu
