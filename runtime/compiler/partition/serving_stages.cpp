#include "runtime/compiler/partition/serving_stages.h"

#include "runtime/compiler/partition/splitter.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/ir/compaction.h"
#include "runtime/ir/traits.h"

namespace tugline {

std::vector<pb::StagePlan::Part> split_for_serving(const pb::Program& program,
                                                   const GrowingDims& growing_dims,
                                                   const Cuts& cuts) {
  const ir::Graph graph(program);
  const auto cache_feeds = program.feeds().end() - growing_dims.size();
  const auto cache_fetches = program.fetches().end() - growing_dims.size();
  std::vector<pb::Program> stages(cuts.size() + 1);
  std::vector<pb::StagePlan::Part> parts(stages.size());
  stages.front().mutable_feeds()->Assign(program.feeds().begin(), cache_feeds);
  stages.back().mutable_fetches()->Assign(program.fetches().begin(), cache_fetches);

  SplitPolicy policy{.routing = SplitPolicy::Routing::kChain,
                     .ranks = separate_ranks(stages.size())};
  for (const int input : stages.front().feeds()) policy.entries[input] = 0;
  std::vector<int> segments;
  for (const pb::Op& op : graph.ops()) {
    const int stage = segments.emplace_back(stage_at(cuts, op.position()));
    for (int earlier = 0; earlier < stage && has_trait(op, ir::kAddressesByOffset); ++earlier)
      parts[earlier].set_sends_whole_storages(true);
  }
  Splitter splitter(graph, segments, std::move(policy));
  for (const int output : stages.back().fetches())
    splitter.route(output, static_cast<int>(cuts.size()));
  for (const auto& [ends, variables] : splitter.channels()) {
    stages[ends.first].mutable_fetches()->Assign(variables.begin(), variables.end());
    stages[ends.second].mutable_feeds()->Assign(variables.begin(), variables.end());
  }
  for (int i = 0; i < growing_dims.size(); ++i) {
    const int stage = stage_at(cuts, graph.positions(cache_fetches[i]).first);
    stages[stage].add_feeds(cache_feeds[i]);
    stages[stage].add_fetches(cache_fetches[i]);
    parts[stage].add_growing_dims(growing_dims[i]);
  }
  for (size_t i = 0; i < stages.size(); ++i) {
    pb::Program& stage = stages[i];
    stage.mutable_ops()->Swap(splitter.bodies[i].mutable_ops());
    *stage.mutable_extensions() = program.extensions();
    ir::adopt_variables(stage, ir::referenced_variables(stage), [&](int v) { return graph[v]; });
    *parts[i].mutable_program() = as_one_body(stage);
  }
  return parts;
}

}  // namespace tugline
