#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "messages/pipeline.pb.h"
#include "messages/task.pb.h"
#include "runtime/compiler/partition/cuts.h"
#include "runtime/schedule/pipeline_graph.h"

namespace tugline {

/// What a step must do before and after the micro-batches that run a program.
struct StepRequirements {
  Dependencies dependencies;
  /// The parameters that get a gradient, by name.
  std::map<std::string, pb::Variable> trained;
  /// The parameters whose presence some program records. See `add_presence`.
  std::set<std::string> recorded;
  /// Those of them that may get no gradient, because every program that trains them records it.
  std::set<std::string> optional;
  /// For each parameter, the stages other than its owner that accumulate a part of its gradient.
  std::map<std::string, std::set<int>> partial_sums;
  /// The state that the program changes in place.
  std::set<std::string> written;
  /// The read-only state that other stages than its owner read, with those stages.
  std::map<std::string, std::pair<pb::Variable, std::set<int>>> shared;
  /// A 16-bit copy of a weight, which a stage makes before its passes.
  struct Cast {
    int stage;
    pb::Variable weight;
    pb::Variable copy;
  };
  /// They are by the name of the copy.
  std::map<std::string, Cast> casts;

  /// Whether the gradients are divided by the micro-batches' total count.
  bool counts = false;

  void merge(const StepRequirements& other);
};

struct TrainingStages {
  /// One for each rank. A stage has a forward and a backward body, and perhaps one for the
  /// gradients of its weights.
  std::vector<pb::RankProgram> programs;
  StepRequirements requirements;
  /// The rank that has each of the program's fetches.
  std::vector<int> fetch_ranks;
  /// For each stage, what its forward pass saves for its backward pass.
  std::vector<int64_t> saved_bytes = {};
};

/// Gives each op to the stage of its position, and makes a channel for whatever crosses a cut,
/// straight to the stage that reads it. It adds the state that has no owner yet to `owners`.
TrainingStages split_for_training(pb::Program program, const Cuts& cuts, const Layout& layout,
                                  Owners& owners);

}  // namespace tugline
