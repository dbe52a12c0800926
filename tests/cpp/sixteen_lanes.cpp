// Compiles the kernels at AVX-512's width, with instructions that any CPU has.
#define TUGLINE_SIMD_WIDTH 16
#define TUGLINE_SIMD_NAMESPACE sixteen
#define TUGLINE_SIMD_TARGET "sse2"
// No register of that target holds 16 floats, so `load_once` must not ask for one.
#define TUGLINE_SIMD_EMULATED

#include "runtime/kernels/cpu/all_kernels.h"

namespace tugline::cpu {

const Kernels& sixteen_lanes() { return sixteen::kKernels; }

}  // namespace tugline::cpu
