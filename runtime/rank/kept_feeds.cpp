#include "runtime/rank/kept_feeds.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/base/error.h"
#include "runtime/exec/extensions.h"
#include "runtime/tensor/bundle.h"

namespace tugline {

BundlePtr KeptFeeds::load(const pb::LoadFeeds& command, const TensorBundle& arguments) {
  const c10::OperatorName callback("tugline_python::call", "");
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  kept_.reset();
  if (!dispatcher.findSchema(callback)) {
    if (!command.has_extensions()) return nullptr;
    load_extensions(command.extensions(), callback.name);
  }
  // The first argument is the pickle of an object that holds its own code.
  const at::Tensor& request = arguments.tensors.at(0);
  const std::vector<at::Tensor> rest(arguments.tensors.begin() + 1, arguments.tensors.end());
  torch::jit::Stack stack{request, request, request, rest};
  dispatcher.findSchemaOrThrow(callback.name.c_str(), "").callBoxed(stack);
  const std::vector<at::Tensor> results = stack.at(0).toTensorVector();
  BundlePtr reply = make_bundle({results.at(0)});
  kept_ = make_bundle({results.begin() + 1, results.end()});
  return reply;
}

BundlePtr KeptFeeds::fill(const TensorBundle& feeds) const {
  BundlePtr filled = make_bundle(feeds.tensors);
  size_t taken = 0;
  for (at::Tensor& feed : filled->tensors) {
    if (feed.defined()) continue;
    if (!kept_ || taken == kept_->tensors.size())
      throw Error(pb::Failure::OP, "its share of the batch has not been loaded");
    feed = kept_->tensors[taken++];
  }
  return filled;
}

}  // namespace tugline
