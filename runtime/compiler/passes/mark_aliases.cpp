#include <map>
#include <set>

#include "runtime/base/text.h"
#include "runtime/compiler/passes/passes.h"

namespace tugline {

void name_variables(ir::MutableGraph& graph) {
  for (int i = 0; i < graph.variables().size(); ++i) {
    if (graph[i].name().empty()) graph.variable(i).set_name(cat(kAnonymous, i));
  }
}

void mark_aliases(ir::MutableGraph& graph) {
  auto is_live_across = [&](int variable, int index) {
    const bool exists =
        graph[variable].kind() != pb::Variable::TEMPORARY || graph.first_producer(variable) < index;
    return exists && (is_persistent(graph[variable]) || graph.last_use(variable) > index);
  };
  std::map<int, std::vector<int>> views;
  for (int i = 0; i < graph.variables().size(); ++i) views[graph[i].storage()].push_back(i);
  for (int i = 0; i < graph.size(); ++i) {
    pb::Op& op = graph.op(i);
    std::set<int> aliases;
    for (const int written : op.writes()) {
      for (const int view : views[graph[written].storage()]) {
        if (is_live_across(view, i)) aliases.insert(view);
      }
    }
    for (const int written : op.writes()) aliases.erase(written);
    op.mutable_aliases()->Assign(aliases.begin(), aliases.end());
  }
}

}  // namespace tugline
