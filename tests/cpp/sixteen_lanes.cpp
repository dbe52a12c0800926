// AVX-512's tiles and loops, in instructions that any CPU has.
#define TUGLINE_LANES 16
#define TUGLINE_LANES_NAME sixteen
#define TUGLINE_LANES_TARGET "sse2"
// No register of that target holds 16 floats, so `load_once` must not ask for one.
#define TUGLINE_LANES_SPAN_REGISTERS

#include "runtime/kernels/cpu/all_kernels.h"

namespace tugline::vector {

const Kernels& sixteen_lanes() { return sixteen::kKernels; }

}  // namespace tugline::vector
