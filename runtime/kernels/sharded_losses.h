#pragma once

#include <torch/library.h>

namespace tugline {

/// Defines the ops of a cross-entropy whose classes are divided among the ranks of a
/// tensor-parallel group. The ranks exchange a few numbers for each row, and never the logits.
void define_sharded_losses(torch::Library& ops);

}  // namespace tugline
