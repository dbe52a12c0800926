#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>

#include "cuda/graph.h"
#include "cuda/nccl/communicator.h"
#include "runtime/device/gpu_library.h"

namespace tugline {
namespace {

std::string uuid_of(int index) {
  cudaDeviceProp properties;
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index));
  return {properties.uuid.bytes, sizeof(properties.uuid.bytes)};
}

}  // namespace
}  // namespace tugline

extern "C" const tugline::GpuLibrary* tugline_gpu_library() {
  using namespace tugline;
  static constexpr GpuLibrary kLibrary{
      .type = c10::kCUDA,
      .torch_has_found_it = [] { return at::detail::getCUDAHooks().isBuilt(); },
      .count = []() -> int { return c10::cuda::device_count(); },
      .identity = uuid_of,
      .new_graph = new_cuda_graph,
      .new_nccl_id = new_nccl_id,
      .open_nccl = open_nccl};
  return &kLibrary;
}
