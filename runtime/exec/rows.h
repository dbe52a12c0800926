#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <vector>

/// Calls an op on fewer or on more rows than its program has. As in a boxed call, the result takes
/// the place of the arguments.
namespace tugline {

using Stack = std::vector<c10::IValue>;

/// Calls a matmul, or an elementwise op of one tensor, once for each row.
void call_by_rows(const c10::OperatorHandle& op, Stack& stack);

/// Whether `call_together` can take that op. On a CPU that is only the packed matmul, whose bits do
/// not depend on the other rows.
bool can_call_together(const c10::OperatorHandle& op, c10::Device device);

/// Calls a matmul once on the rows of all stacks, so that its weight is read once. Returns false,
/// and does nothing, unless all have the same weight.
bool call_together(const c10::OperatorHandle& op, std::span<Stack> stacks);

}  // namespace tugline
