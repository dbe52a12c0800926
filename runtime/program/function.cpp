#include "runtime/program/function.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include "runtime/compiler/passes/liveness.h"
#include "runtime/tensor/copies.h"

namespace tugline {
namespace {

pb::RankProgram body_of_function(const pb::Program& program, c10::Device device) {
  pb::RankProgram part = with_frees(as_one_body(program));
  part.set_for_cuda(device.is_cuda());
  return part;
}

}  // namespace

Function::Function(const pb::Program& program, c10::Device device)
    : device_(device), executor_(body_of_function(program, device), state_, device) {}

std::vector<at::Tensor> Function::run(const std::vector<at::Tensor>& feeds,
                                      const RandomStream& random) {
  // The caller's modes were for the capture.
  const c10::InferenceMode ordinary_tensors(false);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::DeviceGuard on_device(device_);
  const std::atomic<bool> never = false;
  std::vector<at::Tensor> given;
  given.reserve(feeds.size());
  for (const at::Tensor& feed : feeds) given.push_back(moved_to(device_, feed));
  std::vector<at::Tensor> fetched = executor_.run_once(given, random, never);
  for (at::Tensor& tensor : fetched) tensor = moved_to(c10::kCPU, tensor);
  return fetched;
}

}  // namespace tugline
