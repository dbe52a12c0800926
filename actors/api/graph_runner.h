#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actors/job/job.h"
#include "runtime/graphs/linked_graph.h"

namespace tugline {

/// Runs linked graphs on a job's ranks. They hold one graph at a time, with its latest fetches.
class GraphRunner {
 public:
  explicit GraphRunner(JobOptions options) : job_(std::move(options)) {}

  Job& job() { return job_; }

  /// Installs the graph, so that an operator that a rank lacks shows now.
  void add(const std::string& carrier, std::unique_ptr<LinkedGraph> graph);
  const LinkedGraph& graph(const std::string& carrier) const {
    return *carriers_.at(carrier).graph;
  }

  /// `fetches` has the names that each caller wants, and the result has their values, micro-step
  /// after micro-step. A rank that `feeds` leaves out has feeds from its own caller.
  std::vector<BundlePtr> run(const std::string& carrier,
                             const std::vector<std::vector<std::string>>& fetches,
                             const std::map<int, BundlePtr>& feeds);

 private:
  using Places = std::set<LinkedGraph::Place>;
  struct Carrier {
    std::unique_ptr<LinkedGraph> graph;
    uint64_t runs = 0;
  };

  void install(const LinkedGraph& graph, const Places& fetches);

  Job job_;
  std::map<std::string, Carrier> carriers_;
  std::optional<std::pair<const LinkedGraph*, Places>> installed_;
};

}  // namespace tugline
