#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "runtime/base/tracer.h"
#include "runtime/exec/scopes.h"
#include "runtime/tensor/bundle_fwd.h"
#include "runtime/transport/link.h"

namespace tugline {

struct CollectiveTransport;
class Scheduler;
class GpuSequencer;
class CommunicatorRegistry;
class StageGroup;

/// One rank's parameters, buffers and optimiser state, its programs, and the current run's scopes.
/// The carrier and its interceptors share it. It is made, used and destroyed on the compute thread.
class RankState {
 public:
  /// Once `stop` is set, from any thread, a running task ends after its current op.
  explicit RankState(const std::atomic<bool>& stop);
  RankState(const RankState&) = delete;
  RankState& operator=(const RankState&) = delete;
  ~RankState();

  /// Opens its GPU, if it has one, and waits for the other ranks of its groups, whose channels it
  /// takes out of `transport`. The other arguments must outlive this object.
  void connect(CollectiveTransport& transport, const Links& links, CommunicatorRegistry& rings,
               StageGroup& group);
  /// It is null on the CPU.
  GpuSequencer* sequencer() const { return sequencer_; }

  void install(const pb::Install& install);
  /// Keeps copies, unless the tensors are to be shared and are on its device.
  void store(const pb::StateNames& names, const TensorBundle& bundle);
  /// Reads state from files.
  void load(const pb::Load& load);
  /// Works on the tensors themselves, unless it has a GPU.
  void adopt(const pb::StateNames& names, const TensorBundle& bundle);
  /// Returns live host tensors, valid until the next command. Unset state is undefined or empty.
  /// A name may end in `kNormSuffix`.
  BundlePtr fetch(const pb::StateNames& names) const;

  /// Opens the scopes, and saves the state that the run's forward and backward ops will change.
  void begin(uint64_t attempt, const pb::Run& run, const TensorBundle& feeds);
  /// Returns what the run fetched, scope by scope.
  BundlePtr finish();
  /// The run has failed. No further task of it runs, and the rank's tensor-parallel group is told.
  void halt();
  /// Whether the run has failed here only because it has on another rank of that group.
  bool was_left_by_a_peer() const;
  /// Halts, drops the scopes and puts the saved state back. It does nothing between runs.
  /// With replicas, it first completes the failed run's collectives.
  void abort(const pb::Abort& failed);

  /// A GPU rank, and one that has collectives, fires its tasks in a fixed order.
  bool may_fire(int64_t task) const;
  /// Whether its firings may wait for other replicas, even in a scope in which it has no ops.
  bool has_collectives(int64_t task) const;
  /// These go around each firing. The second returns the task that must be told of its turn.
  void begin_firing(int64_t task, int scope);
  std::optional<int64_t> end_firing(Tracer& tracer);
  /// Whether others may be waiting in a collective that an abort would not make.
  bool is_past_reduction() const;

  /// See `pb::Task::checks`. `has_run` says that its body in the minibatch scope has already run.
  void check_finite(int64_t task, bool has_run);

  /// The round id of the run in progress, or 0.
  uint64_t attempt() const { return attempt_; }

  void commit() { committed_attempt_ = attempt_; }
  bool has_committed(uint64_t attempt) const { return committed_attempt_ == attempt; }

  /// The run's last scope, which belongs to no micro-step.
  int minibatch_scope() const;

  /// What the interceptors work on: the run's scopes, or a served model's stage.
  Scopes& scopes();
  /// Loads the rank's stage of a served model. `group` must outlive this object.
  void load_stage(const pb::StagePlan& plan, const TensorBundle& given, int rank,
                  StageGroup& group);

  /// Only rank 0 of a served model has one.
  std::shared_ptr<Scheduler> scheduler;

 private:
  struct Contents;

  std::unique_ptr<Contents> contents_;
  const std::atomic<bool>& stop_;
  GpuSequencer* sequencer_ = nullptr;
  uint64_t attempt_ = 0;
  uint64_t committed_attempt_ = 0;
};

}  // namespace tugline
