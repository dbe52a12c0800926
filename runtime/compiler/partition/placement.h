#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "messages/pipeline.pb.h"
#include "messages/task.pb.h"
#include "runtime/compiler/partition/partition.h"
#include "runtime/schedule/pipeline_graph.h"

namespace tugline {

/// What a step must do around the micro-batches that use a program.
struct StepNeeds {
  Dependencies dependencies;
  /// The parameters that get a gradient, by name.
  std::map<std::string, pb::Variable> trained;
  /// Their names, in the order in which a backward pass completes their gradients.
  std::vector<std::string> completed;
  /// Those of them whose gradients other stages than the owner also sum, with these stages.
  std::map<std::string, std::set<int>> partial_sums;
  /// State that the program changes in place.
  std::set<std::string> written;
  /// Other state, with the stages that read it and do not own it.
  std::map<std::string, std::pair<pb::Variable, std::set<int>>> shared;

  /// The gradients are divided by the pieces' total count.
  bool counts = false;

  void merge(const StepNeeds& other);
};

struct Placement {
  /// By rank. Each stage has a forward and a backward body, and perhaps one for the weights.
  std::vector<pb::RankProgram> programs;
  StepNeeds needs;
  /// Where each of the program's fetches is taken.
  std::vector<int> fetch_ranks;
};

/// Gives each op to the stage of its position, and makes a channel for whatever crosses a cut,
/// straight to the stage that reads it. State without an owner gets the first stage that uses it.
Placement place(const pb::Program& program, const Cuts& cuts, const Layout& layout, Owners& owners);

/// Adds a channel to the bodies at its two ends.
void add_channel(pb::Body& from, pb::Body& to, pb::Channel channel);

}  // namespace tugline
