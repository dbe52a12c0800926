#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "tests/simulated_gpu/counters.h"
#include "tests/simulated_gpu/graph.h"
#include "tests/simulated_gpu/host_views.h"
#include "tests/simulated_gpu/kernels.h"

namespace tugline::simulated {
namespace {

/// Host tensors stay as they are.
Launch copying(const char* name, const at::Tensor& target, const at::Tensor& source) {
  std::vector<Touch> touches;
  if (is_on_gpu(source)) add_touch(touches, source, false);
  if (is_on_gpu(target)) add_touch(touches, target, true);
  HostViews views;
  return {name, std::move(touches), [to = views.to_host(target), from = views.to_host(source)] {
            const at::AutoDispatchBelowADInplaceOrView below_autograd;
            to.copy_(from);
          }};
}

/// Null unless a copy can use the tensor's memory while the host goes on.
std::shared_ptr<Block> pinned_block_of(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() ? block_at(tensor.const_data_ptr()) : nullptr;
}

/// Between two GPUs, the current streams of both wait for the copy, and it waits for both.
void copy_on_devices(const at::Tensor& target, const at::Tensor& source) {
  StreamQueue& from = current_queue(source.device().index());
  StreamQueue& to = current_queue(target.device().index());
  auto order = [](const StreamQueue& earlier, StreamQueue& later) {
    const auto lock = lock_gpus();
    later.clock.join(earlier.clock);
  };
  if (&from != &to) refuse_while_recording("a copy to another GPU");
  order(to, from);
  if (launch(from, copying("aten::copy_", target, source))) count(kKernels);
  order(from, to);
}

void copy_to_device(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  const char* name = "a copy from the host";
  refuse_while_recording(name);
  StreamQueue& queue = current_queue(target.device().index());
  const std::shared_ptr<Block> pinned = pinned_block_of(source);
  if (pinned) finish_early(pinned.get(), queue.clock);
  launch(queue, copying(name, target, source));
  if (!non_blocking) return wait_for(queue, name);
  if (!pinned) return;
  const std::span<std::byte> bytes = reach_of(source);
  when_seen(
      queue.now(), pinned.get(), [pinned, bytes, sent = std::vector(bytes.begin(), bytes.end())] {
        if (std::memcmp(bytes.data(), sent.data(), sent.size()) != 0)
          abort_with(
              "the host has changed pinned memory before a copy from it was known to be done");
      });
}

void copy_to_host(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  const char* name = "a copy to the host";
  refuse_while_recording(name);
  StreamQueue& queue = current_queue(source.device().index());
  count(kBytesToHost, target.nbytes());
  const std::shared_ptr<Block> pinned = pinned_block_of(target);
  if (!non_blocking || !pinned) {
    if (pinned) finish_early(pinned.get(), queue.clock);
    launch(queue, copying(name, target, source));
    return wait_for(queue, name);
  }
  const at::Tensor on_its_way = at::empty_like(target);
  launch(queue, copying(name, on_its_way, source));
  when_seen(queue.now(), pinned.get(), [pinned, on_its_way, bytes = reach_of(target)] {
    std::memcpy(bytes.data(), on_its_way.const_data_ptr(), bytes.size());
  });
}

}  // namespace

at::Tensor& copy(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta() || target.is_meta(),
                              "simulated GPU: a meta tensor has no values to copy");
  if (target.numel() == 0 || target.is_meta()) return target;
  if (target.is_cpu()) {
    copy_to_host(target, source, non_blocking);
  } else if (source.is_cpu()) {
    copy_to_device(target, source, non_blocking);
  } else {
    copy_on_devices(target, source);
  }
  return target;
}

at::Tensor to_copy(const at::Tensor& source, std::optional<at::ScalarType> dtype,
                   std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                   std::optional<bool> pinned, bool non_blocking,
                   std::optional<c10::MemoryFormat> format) {
  if (!non_blocking || !device || !device->is_cpu())
    return at::native::_to_copy(source, dtype, layout, device, pinned, non_blocking, format);
  const at::Tensor like = at::empty_like(source, dtype, layout, device, false, format);
  at::Tensor target = at::detail::empty_strided_generic(
      like.sizes(), like.strides(), pinned_allocator(), c10::DispatchKeySet(c10::DispatchKey::CPU),
      like.scalar_type());
  return copy(target, source, non_blocking);
}

}  // namespace tugline::simulated
