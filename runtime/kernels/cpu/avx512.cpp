#define TUGLINE_LANES 16
#define TUGLINE_LANES_NAME avx512
#define TUGLINE_LANES_TARGET "avx2,fma,avx512f,avx512vl,avx512dq"

#include "runtime/kernels/cpu/all_kernels.h"

namespace tugline::vector {

const Kernels& avx512_kernels() { return avx512::kKernels; }

}  // namespace tugline::vector
