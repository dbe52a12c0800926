#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "messages/table.pb.h"

namespace tugline {

/// Calls an operator of cuda/sparse/operators.cpp, which `require_gpu` has loaded, and returns its
/// result if it has one. It only enqueues. Sizes that a kernel cannot take are a CONFIG error.
c10::IValue call_sparse(const char* name, std::vector<c10::IValue> arguments);

/// A table's optimiser, as those operators take it.
int64_t sparse_optimizer(const pb::TableOptions& options);

}  // namespace tugline
