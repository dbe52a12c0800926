#pragma once

#include "runtime/collective/communicator.h"
#include "runtime/device/gpu.h"
#include "runtime/rank/sequencer.h"

/// How the tensors of a token leave one GPU and reach another: all in one payload, laid out as a
/// bundle is. Tensors on the host, such as sizes, stay in the token and on the host.
namespace tugline {

struct PackedMessage {
  EdgeMessage token;
  /// Undefined if no tensor was on the GPU.
  at::Tensor payload;
};

/// Copies on the current stream, so later kernels may write to the originals.
PackedMessage pack(EdgeMessage token, const Gpu& gpu);

/// Starts to take in the payload of a token that has one, and puts its tensors into the token.
/// They hold their values once the event has happened.
Gpu::InFlight unpack(EdgeMessage& token, const Gpu& gpu, Communicator* group);

}  // namespace tugline
