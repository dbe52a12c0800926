#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace tugline::simulated {

/// Whether libtorch_cuda.so is loaded, which it tries once. Without it, any CPU kernel will do.
bool knows_cuda_kernels();

/// Runs the op's CPU kernel on the device's memory, if CUDA would take the call.
void run_on_device(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack);

at::Tensor& copy(at::Tensor& target, const at::Tensor& source, bool non_blocking);
/// `_to_copy`. For a copy that does not block, libtorch's own would ask CUDA for pinned memory.
at::Tensor to_copy(const at::Tensor& source, std::optional<at::ScalarType> dtype,
                   std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                   std::optional<bool> pinned, bool non_blocking,
                   std::optional<c10::MemoryFormat> format);

}  // namespace tugline::simulated
