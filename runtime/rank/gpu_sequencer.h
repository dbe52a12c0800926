#pragma once

#include <functional>
#include <memory>

#include "runtime/collective/communicator.h"
#include "runtime/device/gpu.h"
#include "runtime/rank/sequencer.h"
#include "runtime/transport/link.h"

namespace tugline {

/// What a sequencer works with. All of it outlives the sequencer.
struct SequencerContext {
  int rank;
  const Gpu& gpu;
  const Links& links;
  /// Opens an NCCL group of all ranks, when it is first needed. Null if some share a GPU.
  std::function<Communicator&()> open_group;
  /// Its firings wait for other ranks' in collectives.
  bool has_collectives;
  /// Makes the collectives that a failed run has left of its first so many firings.
  std::function<void(size_t firings)> skip_firings;
  /// Does work that fails if a peer is lost, and then reports the loss and not its symptom.
  std::function<void(const std::function<void()>&)> with_peers;
};

std::unique_ptr<GpuSequencer> make_sequencer(SequencerContext context);

}  // namespace tugline
