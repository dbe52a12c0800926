#include "runtime/kernels/cpu/all_kernels.h"

namespace tugline::cpu {

const Kernels& avx2_kernels() { return avx2::kKernels; }

}  // namespace tugline::cpu
