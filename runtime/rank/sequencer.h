#pragma once

#include <cstdint>
#include <functional>

#include "messages/cluster.pb.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

/// A token on its way to or from another rank, with its tensors.
struct EdgeMessage {
  int rank;
  pb::Envelope envelope;
  BundlePtr bundle;
};

/// Stands between a rank with a GPU and its links. It takes the tokens' tensors across, by NCCL or
/// through pinned memory, and holds firings and transfers to the `launch_order` where the graph has
/// one. The compute thread uses it.
///
/// NCCL cannot take back a send. So a run that fails still takes every rank through all its
/// transfers, with void tokens for those that were never made.
class GpuSequencer {
 public:
  struct Outlets {
    /// Tokens that hold only host memory, for a link, and tokens for this rank's tasks.
    std::function<void(EdgeMessage&)> transmit;
    std::function<void(EdgeMessage&)> deliver;
    /// It is that task's turn.
    std::function<void(int64_t)> wake;
    /// Another rank has failed, and no further task of the run may fire.
    std::function<void()> halt;
  };

  GpuSequencer() = default;
  GpuSequencer(const GpuSequencer&) = delete;
  GpuSequencer& operator=(const GpuSequencer&) = delete;
  virtual ~GpuSequencer() = default;

  /// Between runs.
  virtual void install(const pb::TaskGraph& graph) = 0;
  virtual void begin(uint64_t attempt) = 0;
  /// That run has failed, whether or not it has begun here.
  virtual void abandon(uint64_t attempt) = 0;
  /// Has `advance` call `then` once the run has nothing left to launch. It replaces an earlier one.
  virtual void when_through(std::function<void()> then) = 0;

  virtual bool may_fire(int64_t task) const = 0;
  /// If not, a bucket that is reduced at once keeps its place among the rank's calls to NCCL.
  virtual bool has_transfers_before_reduction() const = 0;
  /// Call before the firing's ops: they will wait for the tensors that have come for it.
  virtual void fire(int64_t task, int scope) = 0;

  /// The tensors may change as soon as this has returned.
  virtual void send(EdgeMessage token) = 0;
  /// Drops a token of an earlier run.
  virtual void arrive(EdgeMessage token) = 0;

  /// Whether `advance` has something to do, and whether it may come to without a message.
  virtual bool needs_service() const = 0;
  virtual bool must_be_polled() const = 0;
  /// After it has thrown, the ranks are out of step for good.
  virtual void advance(const Outlets& outlets) = 0;
};

}  // namespace tugline
