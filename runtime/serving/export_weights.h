#pragma once

#include "messages/serving.pb.h"
#include "runtime/compiler/passes/narrow_weights.h"
#include "runtime/tensor/frame.h"

namespace tugline {

/// How an export holds a weight that has fewer than 32 bits.
struct StoredForm {
  cpu::Encoding encoding;
  bool is_transposed = false;

  /// About the memory that so many weights take, with their scales.
  int64_t bytes_of(int64_t elements) const;
};
using StoredForms = std::map<std::string, StoredForm>;

/// The quantised and the 16-bit weights, by name.
StoredForms stored_forms_of(pb::ExportedModel& model);

/// Reads the plan's weights, or their slices, from its folder into `state`. It checks the size of
/// every file of the export, and the checksum of each that it reads from. It returns those
/// that are narrower than the plan's variables, and leaves them out of the state.
///
/// Throws a CONFIG error that names the file that is damaged, or the folder if that holds other
/// weights than the export that the plan was made from.
NarrowWeights read_weights(const pb::StagePlan& plan, State& state);

}  // namespace tugline
