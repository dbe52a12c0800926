#include "runtime/rank/gpu_messages.h"

#include <cstring>

#include "runtime/base/error.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"

namespace tugline {

PackedMessage pack(EdgeMessage message, const Gpu& gpu) {
  if (!message.bundle) return {std::move(message), {}};
  auto on_host = std::make_shared<TensorBundle>(*message.bundle);
  TensorBundle on_gpu{std::vector<at::Tensor>(on_host->tensors.size()), on_host->whole_storages};
  bool has_payload = false;
  for (size_t i = 0; i < on_gpu.tensors.size(); ++i) {
    at::Tensor& tensor = on_host->tensors[i];
    if (tensor.defined() && !tensor.is_cpu()) {
      has_payload = true;
      std::swap(tensor, on_gpu.tensors[i]);
    } else if (tensor.defined() && on_host->may_change) {
      // The message may have to wait for its turn.
      tensor = copy_with_layout(tensor);
    }
  }
  message.bundle = on_host;
  if (!has_payload) return {std::move(message), {}};

  BundleWriter writer(on_gpu, kGpuAlignment);
  at::Tensor payload = gpu.new_bytes(writer.payload_size());
  writer.copy_payload(payload);
  pb::GpuAttachment& attachment = *message.envelope.mutable_gpu_attachment();
  attachment.set_size(writer.payload_size());
  *attachment.mutable_header() = std::move(writer).header();
  return {std::move(message), std::move(payload)};
}

Gpu::InFlight unpack(EdgeMessage& message, const Gpu& gpu, Communicator* group) {
  const pb::GpuAttachment& attachment = message.envelope.gpu_attachment();
  const size_t count = attachment.header().tensors_size();
  TUGLINE_CHECK(message.bundle &&
                    message.bundle->tensors.size() == count + !attachment.is_direct() &&
                    (group != nullptr || !attachment.is_direct()),
                "an edge message does not match the header of its GPU tensors");
  std::vector<at::Tensor>& tensors = message.bundle->tensors;
  Gpu::InFlight payload = gpu.receive_bytes_async(attachment.size(), [&](const at::Tensor& bytes) {
    if (attachment.is_direct()) return group->receive(bytes, message.rank);
    const at::Tensor sent = std::move(tensors.back());
    tensors.pop_back();
    TUGLINE_CHECK(sent.is_contiguous() && sent.nbytes() == bytes.nbytes(), "a payload of ",
                  bytes.nbytes(), " bytes came with ", sent.nbytes());
    // The link's memory goes back at once, and a copy from it would wait for the device.
    const at::Tensor pinned = gpu.pinned_bytes(sent.nbytes());
    copy_memory(sent, pinned);
    bytes.copy_(pinned, /*non_blocking=*/true);
  });
  const BundlePtr on_gpu = read_bundle(attachment.header(), payload.bytes);
  for (size_t i = 0; i < count; ++i) {
    if (on_gpu->tensors[i].defined()) tensors[i] = on_gpu->tensors[i];
  }
  return payload;
}

}  // namespace tugline
