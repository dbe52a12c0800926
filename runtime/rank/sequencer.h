#pragma once

#include <cstdint>
#include <functional>

#include "messages/envelope.pb.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

/// A message of a task graph's edge on its way to or from another rank, with its tensors.
struct EdgeMessage {
  int rank;
  pb::Envelope envelope;
  BundlePtr bundle;
};

/// Sits between a GPU rank and its links. It moves the tensors of edge messages, by NCCL or through
/// pinned memory, and keeps firings and transfers in the graph's `launch_order`, if it has one. The
/// compute thread uses it.
///
/// NCCL cannot cancel a send. So a failed run still takes every rank through all its transfers,
/// with void messages in place of those that were never produced.
class GpuSequencer {
 public:
  struct Callbacks {
    /// `transmit` takes messages in host memory for a link, and `deliver` those for local tasks.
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
  virtual void when_drained(std::function<void()> then) = 0;

  virtual bool may_fire(int64_t task) const = 0;
  /// Call before the firing's ops: they will wait for the tensors that have come for it.
  virtual void fire(int64_t task, int scope) = 0;

  /// The tensors may change as soon as this has returned.
  virtual void send(EdgeMessage message) = 0;
  /// Drops a message of an earlier run.
  virtual void arrive(EdgeMessage message) = 0;

  /// Whether `advance` has something to do, and whether that can change without a message.
  virtual bool needs_service() const = 0;
  virtual bool must_be_polled() const = 0;
  /// After it has thrown, the ranks are permanently out of step.
  virtual void advance(const Callbacks& callbacks) = 0;
};

}  // namespace tugline
