#include "actors/api/graph_runner.h"

#include "runtime/exec/kernel_settings.h"
#include "runtime/tensor/bundle.h"

namespace tugline {
namespace {

constexpr int kProgram = 0;

}  // namespace

void GraphRunner::add(const std::string& carrier, std::unique_ptr<LinkedGraph> graph) {
  installed_.reset();
  install(*graph, {});
  carriers_[carrier] = {std::move(graph)};
}

void GraphRunner::install(const LinkedGraph& graph, const Places& fetches) {
  if (installed_ == std::pair(&graph, fetches)) return;
  installed_.reset();
  RankCommands commands;
  for (pb::RankProgram& program : graph.programs(fetches)) {
    const auto rank = static_cast<int>(commands.size());
    pb::Install& install =
        *commands.emplace_back(RankCommand{rank, {}, nullptr}).command.mutable_install();
    (*install.mutable_programs())[kProgram] = std::move(program);
    *install.mutable_graph() = graph.graph();
  }
  job_.execute(std::move(commands));
  job_.throw_if_interrupted();
  installed_ = {&graph, fetches};
}

std::vector<BundlePtr> GraphRunner::run(const std::string& carrier,
                                        const std::vector<std::vector<std::string>>& fetches,
                                        const std::map<int, BundlePtr>& feeds) {
  auto& [graph, runs] = carriers_.at(carrier);
  std::vector<std::vector<LinkedGraph::Place>> wanted(fetches.size());
  Places places;
  for (int caller = 0; caller < std::ssize(fetches); ++caller) {
    for (const std::string& name : fetches[caller]) {
      places.insert(wanted[caller].emplace_back(graph->place_of(name, caller)));
    }
  }
  install(*graph, places);

  const int steps = graph->graph().micro_steps();
  const auto ranks = static_cast<int>(graph->layouts().size());
  pb::Command command;
  pb::Run& run = *command.mutable_run();
  run.mutable_programs()->Resize(steps, kProgram);
  run.set_seed(graph->seed());
  run.set_step(runs);
  run.set_awaits_finish(ranks > 1);
  *run.mutable_settings() = current_kernel_settings();
  RankCommands commands;
  for (int rank = 0; rank < ranks; ++rank) {
    commands.push_back({rank, command, feeds.contains(rank) ? feeds.at(rank) : nullptr});
  }
  const std::vector<BundlePtr> fetched = job_.execute(std::move(commands));
  ++runs;

  std::map<LinkedGraph::Place, int> columns;
  std::vector<int> widths(ranks);
  for (const LinkedGraph::Place& place : places) columns[place] = widths[place.rank]++;
  std::vector<BundlePtr> results;
  for (const auto& own : wanted) {
    TensorBundle& values = *results.emplace_back(make_bundle({}));
    for (int step = 0; step < steps && !own.empty(); ++step) {
      for (const LinkedGraph::Place& place : own) {
        values.tensors.push_back(
            fetched[place.rank]->tensors.at(step * widths[place.rank] + columns[place]));
      }
    }
  }
  return results;
}

}  // namespace tugline
