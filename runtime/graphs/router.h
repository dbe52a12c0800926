#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "runtime/ir/ops.h"
#include "runtime/schedule/topology.h"

namespace tugline {

/// Works out which variables must go with which tokens, so that each task reads what it would read
/// if all tasks were in one process. A value comes from its nearest writer, along the graph's
/// edges. A loop's Cond counts as the writer of all that the loop writes. Tasks are indices of
/// `topology`.
class Router {
 public:
  /// `writes` has, by task, the variables that it makes or changes.
  Router(const Topology& topology, const Variables& variables,
         const std::vector<std::vector<int>>& writes);

  /// Has the value reach `task` before it fires. Throws a CONFIG error if two writers race for it.
  /// If no writer precedes the task, the variable becomes an input of the task's rank.
  void provide(int variable, int task, bool is_required = true);
  /// Has the value that `task` leaves go to its neighbour `next`.
  void forward(int variable, int task, int next);
  /// Has each outermost loop that writes it bring the value to its Cond.
  void bring_out_of_loops(int variable);

  /// The writers that no other follows.
  std::vector<int> last_writers(int variable) const {
    return nearest_writers(variable, std::nullopt, false);
  }

  /// By their two tasks, which are on different ranks.
  const std::map<std::pair<int, int>, std::set<int>>& channels() const { return channels_; }
  /// By rank and variable: a task that cannot do without it, if any.
  const std::map<std::pair<int, int>, std::optional<int>>& inputs() const { return inputs_; }

 private:
  std::vector<int> nearest_writers(int variable, std::optional<int> task, bool inclusive) const;
  void bring(int variable, int task, bool inclusive, std::optional<int> needed_by);
  void close_loop(int variable, int cond, std::optional<int> needed_by);
  void relay(int variable, int from, int to);
  void cross(int variable, int from, int to);
  int rank_of(int task) const { return topology_.task(task).rank(); }

  const Topology& topology_;
  const Variables& variables_;
  /// By variable.
  std::vector<std::set<int>> writers_;
  std::set<std::tuple<int, int, bool>> closed_loops_;
  std::map<std::pair<int, int>, std::set<int>> channels_;
  std::map<std::pair<int, int>, std::optional<int>> inputs_;
};

}  // namespace tugline
