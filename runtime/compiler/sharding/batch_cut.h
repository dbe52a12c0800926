#pragma once

#include <string>
#include <vector>

#include "runtime/compiler/sharding/batch_axis.h"

namespace tugline::sharding {

/// A variable that micro-batches compute, and that the tail needs for the whole batch.
struct Join {
  enum class Kind { kConcatenate, kSum, kMean, kMax, kMin, kAny };
  int variable;
  Kind kind;
  BatchDim along;
  /// Such a partial can also be computed from the batch, with no stage.
  bool is_early;
  /// The tail changes it in place.
  bool is_overwritten;
};

/// A forward pass as a body, which micro-batches run, and a tail, which runs once.
struct BatchCut {
  /// If there is no such cut, or it is not worth making: why, and at which op.
  std::string obstacle = {};
  int obstacle_op = -1;

  std::vector<Join> joins = {};
  /// Lists of ops.
  std::vector<int> tail = {};
  std::vector<int> early = {};
  /// Those that write a buffer, and those that draw the same in each micro-batch.
  std::vector<int> statistics = {};
  std::vector<int> drawn_once = {};
  /// Likelihoods whose mean is over the targets that count.
  std::vector<int> likelihoods = {};
  /// Early sums that the tail only divides by.
  std::vector<int> denominators = {};
  /// By fetch: whether it is linear in the other sums and means, and reads no row.
  std::vector<bool> is_linear = {};
  /// Where the tail begins that is not so, or -1.
  int mixing_op = -1;
};

BatchCut cut_batch(const pb::Program& program, const BatchQuery& query);

}  // namespace tugline::sharding
