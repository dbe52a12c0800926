#include "runtime/kernels/portable.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "runtime/kernels/attention.h"
#include "runtime/kernels/lstm.h"
#include "runtime/kernels/norms.h"

namespace tugline {
namespace {

/// Calls `visit(original, portable, kernel)`.
template <class Visit>
void for_each_portable_op(const Visit& visit) {
  visit("aten::_scaled_dot_product_flash_attention_for_cpu", "tugline::attention", &attend);
  visit("aten::_scaled_dot_product_flash_attention_for_cpu_backward", "tugline::attention_backward",
        &attend_backward);
  visit("aten::mkldnn_rnn_layer", "tugline::lstm_layer", &lstm_layer);
  visit("aten::mkldnn_rnn_layer_backward", "tugline::lstm_layer_backward", &lstm_layer_backward);
  visit("aten::native_layer_norm", "tugline::layer_norm", &normalize_layer);
  visit("aten::native_layer_norm_backward", "tugline::layer_norm_backward",
        &normalize_layer_backward);
  visit("aten::native_group_norm", "tugline::group_norm", &normalize_groups);
  visit("aten::native_group_norm_backward", "tugline::group_norm_backward",
        &normalize_groups_backward);
}

}  // namespace

const char* portable_op(const std::string& op_type) {
  const char* found = nullptr;
  for_each_portable_op([&](const char* original, const char* portable, auto /*kernel*/) {
    if (op_type == original) found = portable;
  });
  return found;
}

bool is_portable_op(const std::string& op_type) {
  bool found = false;
  for_each_portable_op([&](const char* /*original*/, const char* portable, auto /*kernel*/) {
    found |= op_type == portable;
  });
  return found;
}

void define_portable_ops(torch::Library& library) {
  for_each_portable_op([&](const char* original, const char* portable, auto kernel) {
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(original, "");
    library.def(op.schema().cloneWithName(portable, ""), kernel);
  });
}

}  // namespace tugline
