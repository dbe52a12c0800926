#include "runtime/ctr/sparse_operators.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <stdexcept>

#include "runtime/base/error.h"

namespace tugline {

c10::IValue call_sparse(const char* name, std::vector<c10::IValue> arguments) {
  const std::string whole_name = std::string("tugline_gpu::") + name;
  try {
    c10::Dispatcher::singleton().findSchemaOrThrow(whole_name.c_str(), "").callBoxed(arguments);
  } catch (const std::invalid_argument& error) {
    throw Error(pb::Failure::CONFIG, error.what());
  }
  return arguments.empty() ? c10::IValue() : arguments.front();
}

int64_t sparse_optimizer(const pb::TableOptions& options) {
  // The order of `gpu::Optimizer`.
  static_assert(pb::TableOptions::SGD == 0 && pb::TableOptions::ADAGRAD == 1 &&
                pb::TableOptions::ADAM == 2 && pb::TableOptions::SHOW_CLICK == 3);
  return options.optimizer();
}

}  // namespace tugline
