#include "runtime/device/gpu.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>
#include <cstdlib>
#include <thread>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"

namespace tugline {
namespace {

/// Takes a stream from torch's pool, which never destroys it: a tensor may refer to it much later.
c10::Stream stream_on(c10::Device device, bool has_priority) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, has_priority);
}

/// Polls, because a blocking call could not be interrupted if a peer's transfer never arrived.
void poll(const std::function<bool()>& is_done, const std::atomic<bool>& stop) {
  const auto spin_until = std::chrono::steady_clock::now() + std::chrono::milliseconds(20);
  while (!is_done()) {
    if (stop) throw Error(pb::Failure::CANCELLED, "cancelled");
    if (std::chrono::steady_clock::now() < spin_until) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

/// Freeing memory that another stream has used records an event, which throws after a kernel's
/// failure. In a tensor's destructor that would end the process before `wait` could report it.
void free_also_after_a_failure(void* context) {
  const std::unique_ptr<c10::DataPtr> memory(static_cast<c10::DataPtr*>(context));
  const c10::DeleterFnPtr free = memory->get_deleter();
  try {
    free(memory->release_context());
  } catch (const c10::Error& error) {
    log::line(log::Level::kInfo, log::kNoRank, "gpu", "cannot free: ", brief_message(error));
  }
}

/// Like `record_stream`: once the tensor is freed, its memory is not reused before `stream` has
/// finished its pending work. The tensor must own its memory, which a bundle's tensors do not.
void record_stream_safely(c10::Stream stream, const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  c10::DataPtr& memory = tensor.storage().mutable_data_ptr();
  // torch's allocator ignores memory whose deleter is not its own.
  if (auto* wrapped = memory.cast_context<c10::DataPtr>(free_also_after_a_failure)) {
    const std::unique_ptr<c10::DataPtr> own(wrapped);
    memory.release_context();
    memory = std::move(*own);
  }
  tensor.record_stream(stream);
  auto* own = new c10::DataPtr(std::move(memory));
  memory = c10::DataPtr(own->get(), own, free_also_after_a_failure, own->device());
}

bool uses_graphs() {
  const char* setting = std::getenv("TUGLINE_CUDA_GRAPHS");
  const std::string choice = setting != nullptr && *setting != '\0' ? setting : "1";
  if (choice != "0" && choice != "1")
    throw Error(pb::Failure::CONFIG, "TUGLINE_CUDA_GRAPHS is '", choice, "'; use 0 or 1");
  return choice == "1";
}

}  // namespace

c10::Device device_of(std::optional<int> gpu) {
  if (!gpu) return c10::kCPU;
  const c10::DeviceType type = require_gpu(*gpu).type;
  at::globalContext().lazyInitDevice(type);
  return {type, static_cast<c10::DeviceIndex>(*gpu)};
}

Gpu::Gpu(int index)
    : library_(require_gpu(index)),
      device_(device_of(index)),
      compute_(stream_on(device_, false)),
      transfer_(stream_on(device_, true)),
      on_compute_stream_(compute_),
      graphs_(uses_graphs() ? std::make_unique<GraphCache>(library_.new_graph) : nullptr) {}

at::Tensor Gpu::new_bytes(size_t size) const {
  auto allocate = [&] {
    return at::empty({static_cast<int64_t>(size)}, at::dtype(at::kByte).device(device_));
  };
  return graphs_ ? graphs_->retry_without_graphs(allocate) : allocate();
}

at::Tensor Gpu::pinned_bytes(size_t size) const {
  return at::detail::empty_generic({static_cast<int64_t>(size)},
                                   at::globalContext().getPinnedMemoryAllocator(device_.type()),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), at::kByte, {});
}

void Gpu::order(c10::Stream earlier, c10::Stream later) const {
  c10::Event reached(device_.type());
  reached.record(earlier);
  reached.block(later);
}

at::Tensor Gpu::receive_bytes(size_t size,
                              const std::function<void(const at::Tensor&)>& fill) const {
  InFlight arrival = receive_bytes_async(size, fill);
  arrival.done.block(compute_);
  return std::move(arrival.bytes);
}

Gpu::InFlight Gpu::receive_bytes_async(size_t size,
                                       const std::function<void(const at::Tensor&)>& fill) const {
  // Memory from the compute stream's pool might still be in use by its kernels.
  const c10::StreamGuard on_transfer_stream(transfer_);
  at::Tensor bytes = new_bytes(size);
  record_stream_safely(compute_, bytes);
  fill(bytes);
  InFlight arrival{std::move(bytes), c10::Event(device_.type())};
  arrival.done.record(transfer_);
  return arrival;
}

void Gpu::send_bytes(const at::Tensor& bytes, const std::function<void()>& use) const {
  order(compute_, transfer_);
  record_stream_safely(transfer_, bytes);
  const c10::StreamGuard on_transfer_stream(transfer_);
  use();
}

std::vector<at::Tensor> Gpu::upload(std::span<const at::Tensor> tensors,
                                    std::optional<c10::Stream> reader) const {
  const BundleWriter writer(TensorBundle{{tensors.begin(), tensors.end()}}, kGpuAlignment);
  const at::Tensor pinned = pinned_bytes(writer.payload_size());
  writer.write_payload(static_cast<std::byte*>(pinned.data_ptr()));
  // torch's allocator keeps pinned memory from reuse until the copy is done.
  const at::Tensor bytes = receive_bytes(pinned.nbytes(), [&](const at::Tensor& target) {
    target.copy_(pinned, /*non_blocking=*/true);
  });
  if (reader) record_stream_safely(*reader, bytes);
  return std::move(read_bundle(writer.header(), bytes)->tensors);
}

Gpu::InFlight Gpu::download(const at::Tensor& bytes) const {
  InFlight download{pinned_bytes(bytes.nbytes()), c10::Event(device_.type())};
  send_bytes(bytes, [&] {
    download.bytes.copy_(bytes, /*non_blocking=*/true);
    download.done.record(transfer_);
  });
  return download;
}

std::vector<at::Tensor> Gpu::to_host(std::vector<at::Tensor> tensors,
                                     const std::atomic<bool>& stop) const {
  wait(stop);
  for (at::Tensor& tensor : tensors) tensor = moved_to(c10::kCPU, tensor);
  return tensors;
}

void Gpu::wait(const std::atomic<bool>& stop) const {
  poll([&] { return compute_.query() && transfer_.query(); }, stop);
}

}  // namespace tugline
