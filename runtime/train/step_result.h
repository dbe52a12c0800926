#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

namespace tugline {

/// What one micro-batch has fetched. The first values have `names`.
struct MicroBatchResult {
  int64_t rows;
  const std::vector<std::string>& names;
  std::vector<at::Tensor> values;
};

struct StepResult {
  double loss = 0;
  std::map<std::string, double> metrics = {};
  /// The unnamed values of all micro-batches, in order.
  std::vector<at::Tensor> outputs = {};
  /// What the loss and the gradients were divided by.
  double divisor = 1;
  /// Why the step did not commit, if it was not finite.
  std::string not_finite = {};
};

/// A "loss" comes weighted, and a "loss_sum" is divided by the total "count". Every other name is a
/// metric, which is averaged by rows.
StepResult combine(const std::vector<MicroBatchResult>& micro_batches);

}  // namespace tugline
