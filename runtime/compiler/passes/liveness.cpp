#include "runtime/compiler/passes/liveness.h"

#include <algorithm>
#include <map>

#include "runtime/compiler/passes/passes.h"

namespace tugline {
namespace {

/// The temporaries and feeds that a body's ops, channels and condition name, less the fetches.
std::set<int> freeable(const pb::Body& body, const pb::RankProgram& program) {
  std::set<int> variables;
  for (const pb::Op& op : body.ops()) {
    for (const int variable : variables_of(op)) variables.insert(variable);
  }
  for (const auto* channels : {&body.receives(), &body.sends()}) {
    for (const pb::Channel& channel : *channels) {
      variables.insert(channel.variables().begin(), channel.variables().end());
    }
  }
  if (body.has_condition()) variables.insert(body.condition());
  for (const int fetch : program.fetches()) variables.erase(fetch);
  std::erase_if(variables, [&](int index) {
    const pb::Variable::Kind kind = program.variables(index).kind();
    return kind != pb::Variable::TEMPORARY && kind != pb::Variable::FEED;
  });
  return variables;
}

int outermost(int task, const Topology& topology) {
  while (const auto cond = topology.loop_of(task)) task = *cond;
  return task;
}

/// An amplifier that turns one message into several fires repeatedly, as do all tasks after it.
bool fires_once_in_a_scope(int task, const Topology& topology) {
  for (int other = 0; other < topology.size(); ++other) {
    const bool is_before = other == task || topology.precedes(other, task);
    if (is_before && topology.task(other).reply_up_per_steps() > 1) return false;
  }
  return true;
}

}  // namespace

void plan_liveness(pb::RankProgram& program, const Topology& topology) {
  std::map<int, pb::Body*> bodies;
  std::set<int> fire_once;
  std::map<int, std::vector<int>> users;
  for (pb::Body& body : *program.mutable_bodies()) {
    const int task = topology.index_of(body.task());
    bodies[task] = &body;
    if (fires_once_in_a_scope(task, topology)) fire_once.insert(task);
    for (const int variable : freeable(body, program)) {
      users[variable].push_back(outermost(task, topology));
    }
  }
  for (const auto& entry : users) {
    const std::vector<int>& tasks = entry.second;
    const auto last = std::ranges::find_if(tasks, [&](int candidate) {
      return std::ranges::all_of(tasks, [&](int other) {
        return other == candidate || topology.precedes(other, candidate);
      });
    });
    if (last != tasks.end() && fire_once.contains(*last)) bodies[*last]->add_frees(entry.first);
  }
}

void plan_single_run_liveness(Module& module) {
  for (pb::RankProgram& program : module.programs()) {
    const std::set<int> frees = freeable(program.bodies(0), program);
    program.mutable_bodies(0)->mutable_frees()->Assign(frees.begin(), frees.end());
  }
}

}  // namespace tugline
