#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/compiler/cost/cost.h"
#include "runtime/ir/graph.h"

/// Chooses where a program is cut into stages, for training and for serving.
namespace tugline {

/// The stage that holds each weight or buffer, by name.
using Owners = std::map<std::string, int>;

/// The positions at which stages 1, 2, ... begin, in order. Equal ones leave a stage empty.
using Cuts = std::vector<int>;

int stage_at(const Cuts& cuts, int position);

struct CutOptions {
  int stages = 1;
  /// If there are any, each stage after the first begins with the first call of one of these
  /// modules, or of a module inside it. Otherwise the cost model balances the stages.
  std::vector<std::string> modules = {};
  /// The optimiser's work is spread over this many micro-batches.
  int micro_batches = 1;
  Processor processor = Processor::kCpu;
  /// This many of the last feeds and fetches are a KV cache. No cut separates the readers of one of
  /// its tensors from the op that produces its successor.
  int cache_size = 0;
  /// With 0 the stages are balanced by time, and with 1 by the bytes of their state.
  double weight_of_state = 0;
};

/// State that has an owner is first used on that stage or, if the program's order rules that out,
/// on a later one. Throws a CONFIG error if the modules are not called in the given order.
Cuts choose_cuts(const pb::Program& program, const CutOptions& options, const Owners& owners);

/// Gives all state that has no owner yet to the first stage that uses it or its gradient.
void assign_owners(const ir::Graph& graph, const Cuts& cuts, Owners& owners);

}  // namespace tugline
