#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/ivalue.h>

#include <atomic>
#include <functional>
#include <span>
#include <vector>

#include "runtime/exec/seeded_random.h"
#include "runtime/ir/ops.h"
#include "runtime/tensor/frame.h"

namespace tugline {

class DeviceGraph;
struct CudaGraphContext;

/// What the ops of one program are resolved against. It outlives them.
struct Bindings {
  const Variables& variables;
  const pb::Extensions& extensions;
  /// One for each variable.
  std::vector<Slot> slots;
  c10::Device device;
  /// The generators for ops on the device, and for host-only ops.
  at::Generator generator;
  at::Generator host_generator;
  CudaGraphContext* cuda_graphs = nullptr;
};

/// It is called after each op, but not after the ops inside blocks.
using OpListener = std::function<void(const pb::Op&)>;

/// A list of ops, with their operators, literals and variables resolved. It runs them through
/// libtorch's dispatcher, and points into `ops`, which must outlive it.
class OpSequence {
 public:
  /// Each variable of `frees` is freed after the last op that names it. Throws a CAPTURE error for
  /// an operator that this process lacks.
  OpSequence(const Ops& ops, const std::vector<int>& frees, Bindings& bindings);
  OpSequence(OpSequence&&) noexcept;
  ~OpSequence();

  /// Throws an OP error when a kernel does, and CANCELLED once `stop` is set.
  void run(Frame& frame, RandomStream& random, const std::atomic<bool>& stop,
           const OpListener& listener = {});

  /// Runs each op for all frames before the next, and a matmul with a weight once on all their
  /// rows.
  void run_together(std::span<Frame> frames, RandomStream& random, const std::atomic<bool>& stop);

 private:
  struct Call;

  Call compile(const pb::Op& op) const;
  void plan_graphed_segments(const Ops& ops);
  bool replay(std::span<Call> segment, Frame& frame, RandomStream& random,
              const std::atomic<bool>& stop);
  void run_one(Call& call, Frame& frame, RandomStream& random, const std::atomic<bool>& stop);
  bool invoke_together(const Call& call, std::span<Frame> frames);
  void restore_strides(const pb::Op& op, Frame& frame) const;
  void invoke(const Call& call, Frame& frame, RandomStream& random);
  void call_kernel(const Call& call, Frame& frame);
  void rejoin_aliases(const pb::Op& op, Frame& frame) const;
  [[noreturn]] void explain(const pb::Op& op, Frame& frame, const std::exception& error) const;

  Bindings& bindings_;
  std::vector<Call> calls_;
  std::vector<c10::IValue> stack_;
  /// The CUDA graph that is being captured, if any.
  DeviceGraph* capturing_ = nullptr;
};

}  // namespace tugline
