#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "runtime/compiler/passes/pipeline.h"
#include "runtime/ir/graph.h"

namespace tugline {

/// What a pass works on: programs that are compiled together, and their weights if those are
/// constant. It points into the programs and the state.
class Module {
 public:
  Module(std::span<pb::RankProgram> programs, PassOptions options, State* constant_weights)
      : programs_(programs), options_(options), weights_(constant_weights) {}

  std::span<pb::RankProgram> programs() { return programs_; }
  const PassOptions& options() const { return options_; }

  /// One for each program. They are analysed on first use, and last until `commit`.
  std::vector<ir::MutableGraph>& graphs();
  void commit();

  bool has_constant_weights() const { return weights_ != nullptr; }
  // The rest is only for such a module.
  State& weights() { return *weights_; }

  /// The weight that `variable` names, or null.
  const at::Tensor* weight(const ir::Graph& graph, ir::Var variable) const;
  /// Adds a weight to the state, and returns its name.
  std::string store(at::Tensor weight);
  /// Adds a variable for the weight of that name.
  ir::Var add_variable(ir::MutableGraph& graph, const std::string& name) const;
  /// The names of the weights that ops and fetches read, once for each read.
  std::multiset<std::string> weights_read();
  /// Erases the weights that nothing reads.
  void release_unread_weights();

 private:
  std::span<pb::RankProgram> programs_;
  PassOptions options_;
  State* weights_;
  std::vector<ir::MutableGraph> graphs_;
  int stored_ = 0;
};

struct Pass {
  const char* name;
  PassPhase phase;
  bool (*applies)(Module&);
  void (*run)(Module&);
};

/// Runs those of `passes` that are of the phase and apply, as pipeline.h describes. Dead-code
/// elimination follows each pass of `kOptimize`.
void run_passes(std::span<const Pass> passes, PassPhase phase, Module& module);

}  // namespace tugline
