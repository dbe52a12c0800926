#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <torch/headeronly/version.h>

#include "cuda/nccl/communicator.h"
#include "runtime/device/gpu_library.h"

namespace tugline {
namespace {

/// Where torch keeps one cuBLAS workspace for each stream, it frees that with any graph of the
/// stream, though the other graphs still write to it. A workspace that is made during a recording
/// lies in the graph's own memory, so each recording begins and ends without one. Before 2.12 a
/// workspace outlives every graph.
void drop_cublas_workspaces() {
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 12
  at::cuda::clearCublasWorkspacesForStream(c10::cuda::getCurrentCUDAStream().stream());
#endif
}

/// A graph keeps its memory, workspaces included, and torch cannot take that back when it runs out.
void check_room_for_a_graph() {
  constexpr size_t kReservedPart = 8;
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
  TORCH_CHECK(free_bytes > total_bytes / kReservedPart, "only ", free_bytes >> 20U, " of ",
              total_bytes >> 20U, " MiB are free on the GPU");
}

class CudaGraph final : public DeviceGraph {
 public:
  /// torch demands that no replay is under way. If the device has failed, none is.
  ~CudaGraph() override {
    if (replayed_.isCreated() && cudaEventSynchronize(replayed_.event()) != cudaSuccess)
      cudaGetLastError();
  }

  void begin() override {
    check_room_for_a_graph();
    drop_cublas_workspaces();
    // Other threads, such as the user's and NCCL's watchdog, may go on using the device meanwhile.
    graph_.capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
  }

  void end() override {
    graph_.capture_end();
    drop_cublas_workspaces();
  }

  void replay() override {
    graph_.replay();
    replayed_.record();
  }

 private:
  at::cuda::CUDAGraph graph_;
  at::cuda::CUDAEvent replayed_;
};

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
      .new_graph = []() -> std::unique_ptr<DeviceGraph> { return std::make_unique<CudaGraph>(); },
      .new_nccl_id = new_nccl_id,
      .open_nccl = open_nccl};
  return &kLibrary;
}
