#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <span>

#include "messages/task.pb.h"
#include "runtime/tensor/frame.h"

/// The one pipeline of passes. pipeline.cpp has the ordered table, which says when each applies.
///
/// The verifier runs before the first pass and after each one, and a violation is an INTERNAL error
/// that names the pass. With `TUGLINE_DUMP_PASSES=DIR`, the listing is written at the same points.
namespace tugline {

class Executor;
class GraphCache;

enum class PassPhase : uint8_t {
  /// Only removes dead code, for a program that is stored or shown to users.
  kCleanUp,
  /// Makes a finished program safe for users to split at any op.
  kPublish,
  /// Rewrites a program of one body for speed. It depends on the kind of device only.
  kOptimize,
  /// Fits a program to the rank that runs it.
  kLower,
};

struct PassOptions {
  /// Passes may change rounding. Otherwise they keep every bit.
  bool fast = false;
  /// Before `kLower`, any GPU can stand for the rank's.
  c10::Device device = c10::kCPU;
  /// The ops are divided among the tasks of a graph, or will be. Passes then leave the lifetimes of
  /// values alone, since those decide what crosses a cut.
  bool spans_tasks = false;
  /// Stages may accumulate a shared weight's gradient separately, and add the parts once a step.
  bool partial_gradient_sums = false;
  /// The rows are the tokens of several requests, whose bits must not depend on one another.
  bool batch_invariant = false;
};

void run_passes(PassPhase phase, pb::Program& program, const PassOptions& options = {});

/// With `constant_weights`, these are all the programs that will ever run on that state, and none
/// changes it. Passes may then pack, add and erase its entries, which must be on the CPU. Feeds and
/// fetches keep their order, and fetches keep their strides.
void run_passes(PassPhase phase, std::span<pb::RankProgram> programs, const PassOptions& options,
                State* constant_weights = nullptr);

/// Runs the `kLower` passes, and builds the executor. `state` and `graphs` must outlive it.
std::unique_ptr<Executor> make_executor(pb::RankProgram program, State& state,
                                        const PassOptions& options = {},
                                        GraphCache* graphs = nullptr);

/// All ops of the program as the body of task 0.
pb::RankProgram as_one_body(const pb::Program& program);

}  // namespace tugline
