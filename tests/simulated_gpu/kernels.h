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

}  // namespace tugline::simulated
