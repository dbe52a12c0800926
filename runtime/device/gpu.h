#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/StreamGuard.h>

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "runtime/device/gpu_library.h"
#include "runtime/device/graph_cache.h"

namespace tugline {

/// The device of that GPU, or the CPU for none. Throws as `require_gpu` does.
c10::Device device_of(std::optional<int> gpu);

/// One thread's use of a GPU. While it exists, the thread's kernels go to its compute stream, and
/// copies between devices go to its transfer stream. That thread creates and destroys it.
class Gpu {
 public:
  /// The destination of an asynchronous copy. It is valid once the event has completed.
  struct InFlight {
    at::Tensor bytes;
    c10::Event done;
  };

  /// Throws as `require_gpu` does.
  explicit Gpu(int index);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  const GpuLibrary& library() const { return library_; }
  c10::Device device() const { return device_; }
  c10::Stream compute_stream() const { return compute_; }
  c10::Stream transfer_stream() const { return transfer_; }
  /// Null if `TUGLINE_CUDA_GRAPHS` is 0.
  GraphCache* graphs() const { return graphs_.get(); }

  /// Allocates on the current stream. It may drop the CUDA graphs to free memory.
  at::Tensor new_bytes(size_t size) const;

  /// Allocates pinned host memory.
  at::Tensor pinned_bytes(size_t size) const;

  /// Makes future work on `later` wait for all work now on `earlier`. The host does not wait.
  void order(c10::Stream earlier, c10::Stream later) const;

  /// Allocates a buffer and calls `fill` on it with the transfer stream current. The compute stream
  /// then waits for that work. `fill` does not wait for running kernels.
  at::Tensor receive_bytes(size_t size, const std::function<void(const at::Tensor&)>& fill) const;
  /// Like `receive_bytes`, but the user of the buffer must wait for the event.
  InFlight receive_bytes_async(size_t size,
                               const std::function<void(const at::Tensor&)>& fill) const;
  /// Calls `use` with the transfer stream current, ordered after the kernels so far. `bytes` may
  /// then be freed at once, but not written.
  void send_bytes(const at::Tensor& bytes, const std::function<void()>& use) const;

  /// Copies host tensors to the GPU with one copy through pinned memory, keeping strides and
  /// aliasing. It does not wait, and the originals may change at once. Undefined tensors stay
  /// undefined. The memory is not reused before the compute stream and `reader` are done with it.
  std::vector<at::Tensor> upload(std::span<const at::Tensor> tensors,
                                 std::optional<c10::Stream> reader = std::nullopt) const;
  InFlight download(const at::Tensor& bytes) const;
  /// Copies tensors to the host and waits. Tensors that are already there are returned unchanged.
  std::vector<at::Tensor> to_host(std::vector<at::Tensor> tensors,
                                  const std::atomic<bool>& stop) const;

  /// Waits until both streams are idle. Throws a kernel's error, or CANCELLED once `stop` is set.
  void wait(const std::atomic<bool>& stop) const;

 private:
  const GpuLibrary& library_;
  c10::Device device_;
  c10::Stream compute_;
  c10::Stream transfer_;
  c10::StreamGuard on_compute_stream_;
  std::unique_ptr<GraphCache> graphs_;
};

/// cuBLAS and cuDNN choose their kernels by alignments of up to this many bytes.
inline constexpr size_t kGpuAlignment = 256;

}  // namespace tugline
