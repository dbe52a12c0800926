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
class Replay;
struct ReplaySetting;

/// What the ops of one program are resolved against. It outlives them.
struct Bindings {
  const Variables& variables;
  const pb::Extensions& extensions;
  /// By variable.
  std::vector<Slot> slots;
  c10::Device device;
  /// For ops on the device, and for those that need the host.
  at::Generator generator;
  at::Generator host_generator;
  ReplaySetting* replay = nullptr;
};

/// Hears of each op that has run, but not of those in its blocks.
using OpListener = std::function<void(const pb::Op&)>;

/// A list of ops, with their operators, literals and variables resolved. It runs them through
/// libtorch's dispatcher, and points into `ops`, which must outlive it.
class Calls {
 public:
  /// Each of `frees` that an op names goes after the last such op. Throws a CAPTURE error for an
  /// operator that this process lacks.
  Calls(const Ops& ops, const std::vector<int>& frees, Bindings& bindings);
  Calls(Calls&&) noexcept;
  ~Calls();

  /// Throws an OP error when a kernel does, and CANCELLED once `stop` is set.
  void run(Frame& frame, RandomStream& random, const std::atomic<bool>& stop,
           const OpListener& listener = {});

 private:
  struct Call;

  Call compile(const pb::Op& op) const;
  void plan_replays(const Ops& ops);
  bool replay(std::span<Call> stretch, Frame& frame, RandomStream& random,
              const std::atomic<bool>& stop);
  void run_one(Call& call, Frame& frame, RandomStream& random, const std::atomic<bool>& stop);
  void restore_strides(const pb::Op& op, Frame& frame) const;
  void invoke(const Call& call, Frame& frame, RandomStream& random);
  void call_kernel(const Call& call, Frame& frame);
  void rejoin_aliases(const pb::Op& op, Frame& frame) const;
  [[noreturn]] void explain(const pb::Op& op, Frame& frame, const std::exception& error) const;

  Bindings& bindings_;
  std::vector<Call> calls_;
  std::vector<c10::IValue> stack_;
  /// While its ops are being recorded.
  DeviceGraph* recording_ = nullptr;
};

}  // namespace tugline
