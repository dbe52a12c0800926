#include "runtime/program/function.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include "runtime/compiler/passes/pipeline.h"
#include "runtime/tensor/copies.h"

namespace tugline {

Function::Function(const pb::Program& program, c10::Device device)
    : device_(device), executor_(make_executor(as_one_body(program), state_, {.device = device})) {}

std::vector<at::Tensor> Function::run(const std::vector<at::Tensor>& feeds,
                                      const RandomStream& random) {
  // The caller's inference mode and autocast applied to the capture, and must not apply again.
  const c10::InferenceMode ordinary_tensors(false);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::DeviceGuard on_device(device_);
  const std::atomic<bool> never = false;
  std::vector<at::Tensor> given;
  given.reserve(feeds.size());
  for (const at::Tensor& feed : feeds) given.push_back(moved_to(device_, feed));
  std::vector<at::Tensor> fetched = executor_->run_once(given, random, never);
  for (at::Tensor& tensor : fetched) tensor = moved_to(c10::kCPU, tensor);
  return fetched;
}

}  // namespace tugline
