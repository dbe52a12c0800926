#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "runtime/ir/graph.h"
#include "runtime/schedule/topology.h"

namespace tugline {

/// Works out which variables must go with which messages, so that each task reads what it would
/// read if all tasks were in one process. A value comes from its nearest writer, along the graph's
/// edges. A loop's Cond counts as the writer of all that the loop writes. Tasks are indices of
/// `topology`.
class Router {
 public:
  /// `bodies` has an entry for each task.
  Router(const Topology& topology, const Variables& variables,
         const std::vector<ir::Graph>& bodies);

  /// Routes the value to `task` before it fires. Throws a CONFIG error if two writers race for it.
  /// If no writer precedes the task, the variable becomes an input of the task's rank.
  void provide(int variable, int task, bool is_required = true);
  /// Sends the value that `task` leaves to its neighbour `next`.
  void forward(int variable, int task, int next);
  /// Routes the value to the Cond of each outermost loop that writes it.
  void bring_out_of_loops(int variable);

  /// The writers that no other follows.
  std::vector<int> last_writers(int variable) const {
    return nearest_writers(variable, std::nullopt, false);
  }

  /// The variables that each pair of tasks on different ranks exchanges.
  const std::map<std::pair<int, int>, std::set<int>>& channels() const { return channels_; }
  /// Each rank's input variables, with a task that requires the input if there is one.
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
  /// The tasks that write each variable.
  std::vector<std::set<int>> writers_;
  std::set<std::tuple<int, int, bool>> closed_loops_;
  std::map<std::pair<int, int>, std::set<int>> channels_;
  std::map<std::pair<int, int>, std::optional<int>> inputs_;
};

}  // namespace tugline
