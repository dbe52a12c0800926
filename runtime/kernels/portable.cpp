#include "runtime/kernels/portable.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "runtime/kernels/attention.h"
#include "runtime/kernels/lstm.h"
#include "runtime/kernels/norms.h"

namespace tugline {
namespace {

/// Calls `visit(original, twin, kernel)`.
template <class Visit>
void for_each_twin(const Visit& visit) {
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

const char* portable_twin(const std::string& op_type) {
  const char* found = nullptr;
  for_each_twin([&](const char* original, const char* twin, auto /*kernel*/) {
    if (op_type == original) found = twin;
  });
  return found;
}

bool is_portable_twin(const std::string& op_type) {
  bool is_one = false;
  for_each_twin([&](const char* /*original*/, const char* twin, auto /*kernel*/) {
    is_one |= op_type == twin;
  });
  return is_one;
}

void define_portable_twins(torch::Library& library) {
  for_each_twin([&](const char* original, const char* twin, auto kernel) {
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(original, "");
    library.def(op.schema().cloneWithName(twin, ""), kernel);
  });
}

}  // namespace tugline
