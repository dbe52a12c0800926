#pragma once

#include "runtime/collective/communicator.h"
#include "runtime/device/gpu.h"
#include "runtime/rank/sequencer.h"

/// The GPU tensors of an edge message travel in one payload, laid out as a bundle. Host tensors,
/// such as sizes, stay in the message and on the host.
namespace tugline {

struct PackedMessage {
  EdgeMessage message;
  /// Undefined if no tensor was on the GPU.
  at::Tensor payload;
};

/// Copies on the current stream, so later kernels may write to the originals.
PackedMessage pack(EdgeMessage message, const Gpu& gpu);

/// Starts to receive the payload of a message that has one, and puts its tensors into the message.
/// They hold their values once the event has happened.
Gpu::InFlight unpack(EdgeMessage& message, const Gpu& gpu, Communicator* group);

}  // namespace tugline
