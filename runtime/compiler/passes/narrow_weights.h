#pragma once

#include <map>
#include <span>
#include <string>

#include "messages/task.pb.h"
#include "runtime/kernels/encoded_matrix.h"
#include "runtime/tensor/frame.h"

namespace tugline {

/// A weight that is stored with fewer bits than its variable has.
struct NarrowWeight {
  /// Without scales, its values are the weight as it is, of any sizes, in a 16-bit dtype.
  EncodedMatrix matrix;
  /// The variable is the transpose of the matrix.
  bool is_transposed;
  /// The variable's.
  at::ScalarType dtype;
};
using NarrowWeights = std::map<std::string, NarrowWeight>;

/// Adds the weights to the state of the programs. One that only matmuls and embeddings read stays
/// narrow, and each of those gets an `ir::kDequantizeOp`. Any other is decoded now.
void add_narrow_weights(NarrowWeights weights, std::span<pb::RankProgram> programs, State& state);

}  // namespace tugline
