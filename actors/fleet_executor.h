#pragma once

#include <c10/core/Device.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actors/api/fleet.h"
#include "runtime/graphs/task_node.h"

namespace tugline {

/// Runs graphs of task nodes, with PaddlePaddle's methods. docs/task-graphs.md has the rules.
/// Every call blocks, and throws a `tugline::Error`. One thread uses it at a time.
class FleetExecutor {
 public:
  /// With a `cluster_info` of several ranks, each has a process and a caller of its own, and all
  /// make the same calls. With none, this caller gives the tasks of all ranks, and the first `init`
  /// starts the others: `options.ranks` of them or, if that is 0, as many as its tasks name.
  explicit FleetExecutor(const pb::FleetDescriptor& descriptor = {},
                         JobOptions options = {.ranks = 0});

  /// Checks the graph, and copies into `scope` the initial state that it lacks: that of `program`,
  /// if any, and that of the tasks' programs. `task_id_to_rank` may be empty.
  void init(const std::string& carrier_id, const std::optional<Program>& program,
            const std::shared_ptr<Scope>& scope, c10::Device place, int num_micro_batches,
            const std::vector<TaskNode>& task_nodes,
            const std::map<int64_t, int>& task_id_to_rank = {},
            const std::vector<std::string>& inference_root_scope_vars = {},
            const std::vector<std::shared_ptr<Scope>>& micro_scope_list = {});

  /// `feed` is empty, or has an entry for each micro-step. So has the result, unless `fetch` is
  /// empty; a variable that a micro-step never made is undefined.
  std::vector<std::vector<at::Tensor>> run(const std::string& carrier_id,
                                           const std::vector<NamedTensors>& feed = {},
                                           const std::vector<std::string>& fetch = {});

  /// By rank. Only rank 0 knows them, from its first `init`.
  std::vector<pb::Join> nodes() const;

  /// Rank 0 writes the timeline of all ranks. On the others these do nothing.
  void begin_trace(const std::string& path);
  void end_trace();

  /// Ends the ranks that it has started, or leaves the job.
  void close();

 private:
  Fleet& fleet() const;

  std::unique_ptr<Fleet> fleet_;
  std::map<std::string, Caller> callers_;
};

/// What `init` would be told. Throws as it does for a node without a type.
pb::CarrierSpec carrier_spec(int num_micro_batches, const std::vector<TaskNode>& task_nodes,
                             const std::map<int64_t, int>& task_id_to_rank,
                             const std::vector<std::string>& root_variables);

}  // namespace tugline
