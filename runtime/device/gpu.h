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

/// One thread's use of a GPU. While it lives, the thread's kernels go to a compute stream of its
/// own, and copies between devices go to a transfer stream. That thread makes and destroys it.
class Gpu {
 public:
  /// Bytes that are on their way. They have come when the event has happened.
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

  /// For the current stream. It may drop the graphs to find them room.
  at::Tensor new_bytes(size_t size) const;

  /// Host memory that the GPU copies to and from without the host's help.
  at::Tensor pinned_bytes(size_t size) const;

  /// What is put on `later` from now on waits for all that is on `earlier`. The host does not.
  void order(c10::Stream earlier, c10::Stream later) const;

  /// Calls `fill` with new bytes and the transfer stream current. The compute stream then waits
  /// for those. `fill` does not wait for the kernels that are under way.
  at::Tensor take_in(size_t size, const std::function<void(const at::Tensor&)>& fill) const;
  /// The same, but whoever uses the bytes must wait for the event.
  InFlight start_to_take_in(size_t size, const std::function<void(const at::Tensor&)>& fill) const;
  /// Calls `use` with the transfer stream current, behind the kernels so far. `bytes` may then be
  /// dropped at once, but not written.
  void give_out(const at::Tensor& bytes, const std::function<void()>& use) const;

  /// Host tensors on the GPU, with their strides and aliasing, by one copy through pinned memory.
  /// It does not wait, and the originals may change at once. Undefined tensors stay so.
  /// Their memory is not reused before the compute stream, and `reader`, are done with it.
  std::vector<at::Tensor> upload(std::span<const at::Tensor> tensors,
                                 std::optional<c10::Stream> reader = std::nullopt) const;
  InFlight download(const at::Tensor& bytes) const;
  /// The opposite of `upload`. It waits, and leaves tensors that are on the host as they are.
  std::vector<at::Tensor> to_host(std::vector<at::Tensor> tensors,
                                  const std::atomic<bool>& stop) const;

  /// Until both streams are idle. Throws what a kernel has met, or CANCELLED once `stop` is set.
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
