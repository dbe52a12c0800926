#include "runtime/ir/compaction.h"

#include <unordered_map>
#include <unordered_set>

namespace tugline::ir {
namespace {

void renumber_program(pb::Program& program, const std::function<int(int)>& index_of) {
  for (int& feed : *program.mutable_feeds()) feed = index_of(feed);
  for (pb::Op& op : *program.mutable_ops()) renumber(op, index_of);
  for (int& fetch : *program.mutable_fetches()) fetch = index_of(fetch);
}

}  // namespace

std::vector<int> referenced_variables(pb::Program& part) {
  std::vector<int> indices;
  std::unordered_set<int> seen;
  renumber_program(part, [&](int index) {
    if (seen.insert(index).second) indices.push_back(index);
    return index;
  });
  return indices;
}

void adopt_variables(pb::Program& part, const std::vector<int>& indices,
                     const std::function<pb::Variable(int)>& variable_at) {
  Variables adopted;
  std::unordered_map<int, int> numbers;
  std::unordered_map<int, int> storages;
  for (const int index : indices) {
    const int number = numbers[index] = adopted.size();
    pb::Variable& variable = *adopted.Add() = variable_at(index);
    variable.set_storage(storages.try_emplace(variable.storage(), number).first->second);
    variable.clear_parameter();
  }
  part.mutable_variables()->Swap(&adopted);
  renumber_program(part, [&](int index) { return numbers.at(index); });
  for (const int feed : part.feeds()) part.mutable_variables(feed)->set_kind(pb::Variable::FEED);
}

}  // namespace tugline::ir
