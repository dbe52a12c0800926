#pragma once

#include <functional>
#include <memory>

#include "runtime/collective/communicator.h"
#include "runtime/device/gpu.h"
#include "runtime/rank/sequencer.h"
#include "runtime/transport/link.h"

namespace tugline {

/// What a launcher works with. All of it outlives the launcher.
struct SequencerSetting {
  int rank;
  const Gpu& gpu;
  const Links& links;
  /// Opens an NCCL group of all ranks, when it is first needed. Null if some share a GPU.
  std::function<Communicator&()> open_group;
  /// Reduces all buckets with the replicas. For a run that has failed it only keeps them company.
  std::function<void(bool has_failed)> reduce;
  /// Does work that fails if a peer is lost, and then reports the loss and not its symptom.
  std::function<void(const std::function<void()>&)> with_peers;
};

std::unique_ptr<GpuSequencer> make_sequencer(SequencerSetting setting);

}  // namespace tugline
