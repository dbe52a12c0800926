#include "cuda/graph.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAException.h>
#include <c10/util/ScopeExit.h>
#include <torch/headeronly/version.h>

#include <mutex>

namespace tugline {
namespace {

/// From 2.12 on, torch frees a stream's cuBLAS workspace with any graph of the stream, though the
/// other graphs still write to it. A workspace that is made during a recording lies in the graph's
/// own memory, so each recording begins and ends without one.
void drop_cublas_workspaces() {
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 12
  at::cuda::clearCublasWorkspacesForStream(c10::cuda::getCurrentCUDAStream().stream());
#endif
}

/// Leaves memory for the user's kernels and for other processes, which cannot make us drop a graph.
void check_room_for_a_graph() {
  constexpr size_t kReservedPart = 8;
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
  TORCH_CHECK(free_bytes > total_bytes / kReservedPart, "only ", free_bytes >> 20U, " of ",
              total_bytes >> 20U, " MiB are free on the GPU");
}

/// When a capture has been invalidated, torch's `capture_end` throws half way, and leaves its
/// allocator and generator capturing. So we put a harmless capture in its place. Returns whether we
/// had to.
bool replace_invalid_capture() {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
  cudaStreamCaptureStatus status{};
  if (cudaStreamIsCapturing(stream, &status) == cudaSuccess &&
      status == cudaStreamCaptureStatusActive) {
    return false;
  }
  cudaGraph_t none = nullptr;
  cudaStreamEndCapture(stream, &none);
  cudaGetLastError();
  C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  // torch warns of a graph without nodes.
  const cudaHostFn_t nothing = [](void* /*data*/) {};
  C10_CUDA_CHECK(cudaLaunchHostFunc(stream, nothing, nullptr));
  return true;
}

class CudaGraph final : public DeviceGraph {
 public:
  /// torch demands that no replay is under way. If the device has failed, none is.
  ~CudaGraph() override {
    if (replayed_.isCreated() && cudaEventSynchronize(replayed_.event()) != cudaSuccess)
      cudaGetLastError();
  }

  void begin(DeviceGraph* sharing) override {
    std::unique_lock lock(recording_mutex_);
    // A pool cannot use what the warm-up has left in torch's cache, nor free it while recording.
    drop_cublas_workspaces();
    c10::cuda::CUDACachingAllocator::emptyCache();
    check_room_for_a_graph();
    users_state_ = default_generator_.graphsafe_get_state();
    default_generator_.graphsafe_set_state(generator_);
    auto restore =
        c10::make_scope_exit([&] { default_generator_.graphsafe_set_state(users_state_); });
    const c10::MempoolId_t pool =
        sharing != nullptr ? static_cast<CudaGraph*>(sharing)->graph_.pool() : c10::MempoolId_t{};
    // Other threads, such as the user's and NCCL's watchdog, may go on using the device meanwhile.
    graph_.capture_begin(pool, cudaStreamCaptureModeThreadLocal);
    restore.release();
    recording_lock_ = std::move(lock);
  }

  at::Generator seek(uint64_t offset) override {
    auto* philox = generator_.get<at::CUDAGeneratorImpl>();
    const uint64_t reached = philox->philox_cuda_state(0).offset_intragraph_;
    TORCH_CHECK(reached <= offset, "the random ops of a graph overlap");
    philox->philox_cuda_state(offset - reached);
    return generator_;
  }

  void end() override {
    const std::unique_lock lock = std::move(recording_lock_);
    const auto restore =
        c10::make_scope_exit([&] { default_generator_.graphsafe_set_state(users_state_); });
    const bool was_invalidated = replace_invalid_capture();
    graph_.capture_end();
    drop_cublas_workspaces();
    TORCH_CHECK(!was_invalidated, "an op did what a CUDA graph cannot record");
  }

  void replay(uint64_t seed) override {
    generator_.set_current_seed(seed);
    graph_.replay();
    replayed_.record();
  }

 private:
  /// A recording borrows the default generator, since many ops take no other.
  static inline std::mutex recording_mutex_;
  std::unique_lock<std::mutex> recording_lock_;
  at::Generator default_generator_ = at::cuda::detail::getDefaultCUDAGenerator();
  at::Generator users_state_;
  at::Generator generator_ = at::cuda::detail::createCUDAGenerator();
  at::cuda::CUDAGraph graph_;
  at::cuda::CUDAEvent replayed_;
};

}  // namespace

std::unique_ptr<DeviceGraph> new_cuda_graph() { return std::make_unique<CudaGraph>(); }

}  // namespace tugline
