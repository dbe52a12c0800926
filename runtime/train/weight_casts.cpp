#include "runtime/train/weight_casts.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/base/text.h"
#include "runtime/compiler/passes/casts.h"

namespace tugline {
namespace {

void hoist_on_rank(pb::RankProgram& program, StepRequirements& requirements) {
  ir::MutableGraph graph(program);
  ir::Builder builder = graph.builder();
  // Another rank holds on to what it is sent, or sends it back.
  std::set<int> crossing;
  for (const pb::Body& body : program.bodies()) {
    for (const auto* channels : {&body.sends(), &body.receives()}) {
      for (const pb::Channel& channel : *channels) {
        for (const int variable : channel.variables()) crossing.insert(graph[variable].storage());
      }
    }
  }
  std::map<int, int> copies;
  int index = 0;
  for (const pb::Body& body : program.bodies()) {
    for (const int end = index + body.ops_size(); index < end; ++index) {
      const pb::Op& op = graph.op(index);
      if (!is_weight_cast(graph, op)) continue;
      const pb::Variable& weight = graph[op.arguments(0)];
      const ir::Var result = op.results(0);
      if (requirements.written.contains(weight.name()) || crossing.contains(result) ||
          !graph.is_immutable(result) || graph.is_fetched(result)) {
        continue;
      }
      const int stage = stage_of_task(body.task());
      const std::string name = cat(weight.name(), "@", graph[result].dtype(), ".", stage);
      const ir::Var copy = builder.named(name, pb::Variable::STATE, graph[result]);
      *builder.variable(copy).mutable_strides() = graph[result].strides();
      requirements.casts.try_emplace(name, StepRequirements::Cast{stage, weight, graph[copy]});
      copies[result] = copy;
      graph.erase(index);
    }
  }
  if (copies.empty()) return;
  auto hoisted = [&](int variable) {
    const auto found = copies.find(variable);
    return found == copies.end() ? variable : found->second;
  };
  for (pb::Op& op : graph.ops()) renumber(op, hoisted);
  for (int i = 0; i < program.variables_size(); ++i) {
    if (!copies.contains(i)) graph.variable(i).set_storage(hoisted(graph[i].storage()));
  }
  graph.commit();
}

}  // namespace

void hoist_weight_casts(TrainingStages& stages) {
  for (pb::RankProgram& program : stages.programs) {
    auto casts = [](const pb::Body& body) {
      return std::ranges::count(body.ops(), kCastOp, &pb::Op::type) > 0;
    };
    if (std::ranges::any_of(program.bodies(), casts)) hoist_on_rank(program, stages.requirements);
  }
}

}  // namespace tugline
