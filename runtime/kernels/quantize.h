#pragma once

#include "runtime/kernels/encoded_matrix.h"

namespace tugline {

/// Quantises finite floats of the sizes [..., columns, depth] on the CPU, to `kInt8` or `kInt4`.
/// Every CPU gives the same bits, so hosts that export one model get equal files.
///
/// It returns int8 in place of int4 if the matrix is too large or too small for float16 scales.
EncodedMatrix quantize(const at::Tensor& matrix, cpu::Encoding encoding);

}  // namespace tugline
