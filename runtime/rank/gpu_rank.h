#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "runtime/collective/bucket_queue.h"
#include "runtime/collective/communicator_registry.h"
#include "runtime/collective/job_groups.h"
#include "runtime/device/gpu.h"
#include "runtime/rank/sequencer.h"

namespace tugline {

/// The index of the GPU that the plan gives this rank, if any. Throws a CONFIG error that names the
/// rank if it cannot be used.
std::optional<int> gpu_in(const pb::Connect& plan);

/// The part of a rank's state that only a GPU rank has. It is made, used and destroyed on the
/// compute thread; `links`, `rings` and `stop` outlive it.
class GpuRank {
 public:
  GpuRank(int gpu, const pb::Connect& plan, const Links& links, JobGroups& groups,
          CommunicatorRegistry& rings, const std::atomic<bool>& stop);

  const Gpu& gpu() const { return gpu_; }
  GpuSequencer& sequencer() const { return *sequencer_; }

  /// It is null without replicas.
  BucketQueue* buckets() const { return buckets_.get(); }

  /// Launches NCCL calls of the compute stream after all transfers so far, and before later ones.
  void between_transfers(const std::function<void()>& calls) const;

  /// Waits until all that was launched has taken effect, and throws if some of it has failed.
  void synchronize() const;

 private:
  /// Gives the coordinator time to name a lost node, which is the likelier cause.
  void with_peers(const std::function<void()>& work) const;

  Gpu gpu_;
  pb::Connect plan_;
  const std::atomic<bool>& stop_;
  std::vector<Communicator*> groups_;
  std::unique_ptr<BucketQueue> buckets_;
  std::unique_ptr<GpuSequencer> sequencer_;
};

}  // namespace tugline
