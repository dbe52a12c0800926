#pragma once

#include <optional>
#include <string>
#include <vector>

#include "messages/fleet.pb.h"
#include "runtime/graphs/joined_programs.h"
#include "runtime/graphs/router.h"

namespace tugline {

/// What the callers of `init` have declared, as a checked graph and a program for each rank.
/// There is one caller for all ranks, or one for each. Every mistake is a CONFIG error.
class LinkedGraph {
 public:
  LinkedGraph(const std::vector<pb::CarrierSpec>& specs, int ranks);
  LinkedGraph(const LinkedGraph&) = delete;
  LinkedGraph& operator=(const LinkedGraph&) = delete;

  const pb::TaskGraph& graph() const { return graph_; }
  uint64_t seed() const { return joined_.seed(); }
  /// One for each rank.
  const std::vector<pb::ScopeLayout>& layouts() const { return layouts_; }

  /// State that several ranks share: after a run, the first rank has the value that the rest need.
  using Copies = std::map<std::string, std::vector<int>>;
  const Copies& shared_state() const { return shared_state_; }

  struct Place {
    int rank;
    int variable;
    auto operator<=>(const Place&) const = default;  // NOLINT(modernize-use-nullptr)
  };
  /// Returns where a micro-step's last value of `name` is when a run ends. If several ranks have
  /// one, the caller on `rank` gets its own.
  Place place_of(const std::string& name, int rank) const;

  /// Returns a program for each rank, which fetches that rank's entries of `fetches` in order.
  std::vector<pb::RankProgram> programs(const std::set<Place>& fetches) const;

  pb::CostEstimate estimate() const;

 private:
  int rank_of(int task) const { return topology_.task(task).rank(); }
  const pb::Variable& variable(int index) const { return joined_.variables()[index]; }

  std::vector<int> reads_of(int task) const;
  void route(const std::vector<pb::CarrierSpec>& specs);
  bool is_private(int state) const;
  void check_shared_state(int state) const;
  void lay_out_feeds();
  void lay_out_state();
  void lay_out_outputs();

  bool has_one_caller_;
  pb::TaskGraph graph_;
  Topology topology_;
  JoinedPrograms joined_;
  /// One for each task. They point into `joined_`.
  std::vector<ir::Graph> bodies_;
  Router router_;
  /// The ranks and tasks that use a state variable.
  struct Users {
    std::set<int> ranks;
    std::set<int> writing_tasks;
  };
  std::map<int, Users> state_users_;
  /// The (rank, variable) pairs that a task has asked to be sent.
  std::set<std::pair<int, int>> delivered_;
  std::vector<pb::ScopeLayout> layouts_;
  Copies shared_state_;
};

}  // namespace tugline
