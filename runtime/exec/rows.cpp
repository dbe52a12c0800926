#include "runtime/exec/rows.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "runtime/ir/traits.h"

namespace tugline {
namespace {

at::Tensor result_of(const c10::OperatorHandle& op, Stack stack) {
  op.callBoxed(stack);
  return std::move(stack.at(0)).toTensor();
}

/// BLAS may also choose its kernel by the alignment, so each row is copied.
at::Tensor row_of(const at::Tensor& matrix, int64_t row) {
  return matrix.narrow(0, row, 1).clone(at::MemoryFormat::Contiguous);
}

at::Tensor grouped_matmul_by_rows(const Stack& stack) {
  const at::Tensor &rows = stack[0].toTensor(), &weights = stack[1].toTensor();
  const at::Tensor ends = stack[2].toTensor().to(at::kLong);
  at::Tensor result = rows.new_zeros({rows.size(0), weights.size(2)});
  for (int64_t group = 0, row = 0; group < ends.numel(); ++group) {
    for (const auto end = ends[group].item<int64_t>(); row < end; ++row)
      result.narrow(0, row, 1).copy_(row_of(rows, row).mm(weights[group]));
  }
  return result;
}

int rows_argument(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  return schema.argumentIndexWithName("rows").value_or(schema.name() == "aten::addmm" ? 1 : 0);
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.const_data_ptr() == b.const_data_ptr() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

}  // namespace

void call_by_rows(const c10::OperatorHandle& op, Stack& stack) {
  const std::string& name = op.schema().name();
  if (name == "aten::_grouped_mm") {
    stack = {grouped_matmul_by_rows(stack)};
    return;
  }
  const int argument = rows_argument(op);
  const at::Tensor whole = stack[argument].toTensor();
  if (whole.numel() == 0) return op.callBoxed(stack);
  const at::Tensor rows = whole.reshape({-1, whole.size(-1)});
  const at::Tensor addend = argument > 0 ? stack[0].toTensor() : at::Tensor();
  std::vector<at::Tensor> results;
  for (int64_t row = 0; row < rows.size(0); ++row) {
    stack[argument] = row_of(rows, row);
    if (addend.defined() && addend.dim() == 2 && addend.size(0) > 1) stack[0] = row_of(addend, row);
    results.push_back(result_of(op, stack));
  }
  const at::Tensor joined = at::cat(results);
  // Later views rely on an elementwise result's having the order of its input.
  stack = {ir::has_trait(name, ir::kMatmul)
               ? joined
               : at::empty_like(whole, joined.options()).copy_(joined.view(whole.sizes()))};
}

bool can_call_together(const c10::OperatorHandle& op, c10::Device device) {
  const std::string& name = op.schema().name();
  return device.is_cpu() ? name == ir::kPackedMatmulOp
                         : name == "aten::mm" || name == "aten::addmm";
}

bool call_together(const c10::OperatorHandle& op, std::span<Stack> stacks) {
  const c10::FunctionSchema& schema = op.schema();
  const int argument = rows_argument(op);
  const int sizes = schema.argumentIndexWithName("sizes").value_or(-1);
  const int addend = schema.argumentIndexWithName("addend").value_or(-1);
  Stack shared = stacks[0];
  std::vector<at::Tensor> parts;
  for (const Stack& stack : stacks) {
    for (int i = 0; i < std::ssize(shared); ++i) {
      if (i == argument || i == addend || !shared[i].isTensor()) continue;
      if (!is_same_view(stack[i].toTensor(), shared[i].toTensor())) return false;
    }
    const at::Tensor& rows = stack[argument].toTensor();
    parts.push_back(rows.dim() == 2 ? rows : rows.flatten(0, -2));
  }
  if (argument > 0 && shared[0].toTensor().dim() > 1) return false;
  shared[argument] = at::cat(parts);
  if (sizes >= 0) shared[sizes] = shared[addend] = c10::IValue();
  const at::Tensor all = result_of(op, std::move(shared));
  for (int64_t i = 0, row = 0; i < std::ssize(stacks); row += parts[i++].size(0)) {
    Stack& stack = stacks[i];
    // A copy has the offset and the alignment that the result would have had alone.
    at::Tensor result = all.narrow(0, row, parts[i].size(0)).clone();
    if (sizes >= 0 && !stack[sizes].isNone()) result = result.view(stack[sizes].toDimVector());
    if (addend >= 0 && !stack[addend].isNone()) {
      const at::Tensor& other = stack[addend].toTensor();
      const bool is_first =
          stack[schema.argumentIndexWithName("addend_is_first").value_or(0)].toBool();
      result = is_first ? other.add(result) : result.add(other);
    }
    stack = {std::move(result)};
  }
  return true;
}

}  // namespace tugline
