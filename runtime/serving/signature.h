#pragma once

#include <vector>

#include "messages/export.pb.h"
#include "runtime/tensor/bundle.h"

namespace tugline {

/// A call's tensors, as a variant of the model takes them.
struct BoundInputs {
  int variant = 0;
  std::vector<at::Tensor> feeds;
  /// The outputs' names, with the LoD of an input for those that have a row for each of its rows.
  std::vector<pb::TensorMeta> output_labels;
};

/// Matches labelled tensors to the model's inputs by name. The offsets of a LoD become inputs that
/// the call leaves out. Throws a CONFIG error that says what was expected.
BoundInputs bind_inputs(const pb::ExportedModel& model, const TensorBundle& given);

/// Such as "int64 [batch, sequence]".
std::string describe(const pb::TensorSpec& spec);

}  // namespace tugline
