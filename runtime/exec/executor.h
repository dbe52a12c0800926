#pragma once

#include <atomic>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "messages/task.pb.h"
#include "runtime/exec/op_sequence.h"
#include "runtime/tensor/bundle.h"

namespace tugline {

class GraphCache;

/// Runs one rank's part of a program, task by task, below autograd. A task that has no body does
/// nothing. It points into `state`, which must outlive it. One thread uses it at a time.
class Executor {
 public:
  /// Throws a CAPTURE error for an operator that this process lacks. State that the program names
  /// and `state` lacks is added as an empty tensor, for a kernel or a later store to fill.
  ///
  /// It runs on the device that the program was lowered for: see `make_executor`. On a GPU it only
  /// enqueues work, on the thread's current stream, and the state must be on that GPU. With
  /// `graphs`, which belong to that stream and outlive it, it replays segments as CUDA graphs.
  Executor(pb::RankProgram program, State& state, GraphCache* graphs = nullptr);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  /// For each feed, whether the ops want it on the GPU.
  std::vector<bool> feeds_for_gpu() const;

  /// Sizes an empty frame and fills in the feeds, which it takes from the front of `feeds`. It
  /// moves those that are on the wrong device, unless they have no dimension and may be sizes.
  void open(Frame& frame, std::span<const at::Tensor>& feeds) const;

  /// Stores the tensors that came with a message from `peer`.
  void receive(int64_t task, int64_t peer, const TensorBundle& bundle, Frame& frame) const;

  bool has_ops(int64_t task) const;
  /// Whether it holds an optimiser's ops.
  bool updates() const;

  /// Throws an OP error when a kernel does, and CANCELLED once `stop` is set. With
  /// `stops_at_nan`, it throws NOT_FINITE when an op gives a NaN.
  void run(int64_t task, Frame& frame, RandomStream& random, const std::atomic<bool>& stop,
           bool stops_at_nan = false);

  /// Appends the tensors and variables that the task's body lists in `finite`.
  void list_checked(int64_t task, Frame& frame, std::vector<at::Tensor>& tensors,
                    std::vector<const pb::Variable*>& variables) const;

  /// Element 0 of the variable that a Cond reads.
  bool condition(int64_t task, Frame& frame) const;

  /// The tensors that go with a message to `peer`, or null if there are none.
  BundlePtr pack(int64_t task, int64_t peer, Frame& frame) const;

  /// Call when the task has sent its messages: it frees what no later task needs.
  void release(int64_t task, Frame& frame) const;

  /// Appends the program's fetches.
  void fetch(Frame& frame, std::vector<at::Tensor>& fetched) const;

  /// For a program of one body: runs that in a frame of its own, and returns the fetches.
  std::vector<at::Tensor> run_once(std::span<const at::Tensor> feeds, RandomStream random,
                                   const std::atomic<bool>& stop);

  /// The same for several runs in lockstep, whose matmuls read each weight once. `feeds` and the
  /// result have those of each run in turn. On a CPU, each gets the bits that it would get alone.
  std::vector<at::Tensor> run_together(std::span<const at::Tensor> feeds, size_t runs,
                                       RandomStream random, const std::atomic<bool>& stop);

  /// The entries of the state that must be restored if a run fails.
  const std::vector<at::Tensor*>& written_state() const { return written_state_; }

 private:
  struct CompiledBody {
    const pb::Body& body;
    OpSequence calls;
  };

  const pb::Body& body_of(int64_t task) const;
  void refuse_nan(const pb::Op& op, Frame& frame) const;
  c10::Device device_of(int variable) const;

  pb::RankProgram program_;
  c10::Device device_;
  std::vector<at::Tensor> constants_;
  std::unique_ptr<CudaGraphContext> cuda_graphs_;
  Bindings bindings_;
  std::unordered_map<int64_t, CompiledBody> bodies_;
  std::vector<at::Tensor*> written_state_;
  std::unordered_set<const pb::Channel*> changing_channels_;
};

}  // namespace tugline
