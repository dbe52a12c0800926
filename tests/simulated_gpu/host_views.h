#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>

#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace tugline::simulated {

/// It includes the tensors in lists, and leaves out undefined ones.
void for_each_tensor(const c10::IValue& value, const std::function<void(const at::Tensor&)>& visit);

/// CPU tensors that replace the device's during one call, and alias as those do. They own no
/// memory of the device.
class HostViews {
 public:
  /// With a `filler`, they use scratch memory filled with it, and nothing is copied back.
  explicit HostViews(std::optional<int> filler = std::nullopt) : filler_(filler) {}

  at::Tensor to_host(const at::Tensor& tensor);
  torch::jit::Stack to_host(c10::ArrayRef<c10::IValue> values);

  /// Gives the originals the sizes and memory that a kernel has given their views. Returns its
  /// results on the current device.
  torch::jit::Stack to_device(c10::ArrayRef<c10::IValue> results);

 private:
  c10::Storage storage_on_host(const c10::Storage& storage, at::ScalarType dtype);
  c10::Storage storage_on_device(const c10::Storage& storage);
  at::Tensor tensor_on_device(const at::Tensor& tensor);
  c10::DataPtr upload(const c10::Storage& storage) const;

  template <class T>
  struct Pair {
    T device;
    T host;
  };

  std::optional<int> filler_;
  std::vector<Pair<c10::Storage>> storages_;
  std::vector<Pair<at::Tensor>> tensors_;
};

}  // namespace tugline::simulated
