#include <algorithm>
#include <numeric>
#include <set>
#include <vector>

#include "runtime/compiler/passes/rewrites.h"
#include "runtime/ir/ops.h"

namespace tugline {
namespace {

void bypass_detaches(pb::Program& program) {
  // An in-place op may reshape one of two handles on the same memory, so those must stay two.
  // Only ops that follow the detach matter.
  std::vector<int> last_write(program.variables_size(), -1);
  for (int i = 0; i < program.ops_size(); ++i) {
    for (const int written : program.ops(i).writes()) {
      last_write[program.variables(written).storage()] = i;
    }
  }

  std::vector<int> names(program.variables_size());
  std::iota(names.begin(), names.end(), 0);
  for (int i = 0; i < program.ops_size(); ++i) {
    pb::Op& op = *program.mutable_ops(i);
    renumber(op, [&](int index) { return names[index]; });
    if (op.type() != "aten::detach") continue;
    const int original = op.arguments(0).variable();
    if (last_write[program.variables(original).storage()] < i) {
      names[op.results(0).variable()] = original;
    }
  }
  for (int& fetch : *program.mutable_fetches()) fetch = names[fetch];
}

void drop_unneeded(Ops& ops, std::set<int> needed) {
  std::vector<bool> doomed(ops.size());
  for (int i = ops.size() - 1; i >= 0; --i) {
    pb::Op& op = ops[i];
    const std::vector<int> outputs = outputs_of(op);
    // An op without results is there to check something.
    doomed[i] = op.writes().empty() && !outputs.empty() &&
                std::ranges::none_of(outputs, [&](int output) { return needed.contains(output); });
    if (doomed[i]) continue;
    for (pb::Block& block : *op.mutable_blocks()) {
      drop_unneeded(*block.mutable_ops(), {outputs.begin(), outputs.end()});
    }
    for (const int input : inputs_of(op)) needed.insert(input);
  }
  erase_ops(ops, doomed);
}

}  // namespace

void prune(pb::Program& program) {
  bypass_detaches(program);
  drop_unneeded(*program.mutable_ops(), {program.fetches().begin(), program.fetches().end()});
}

}  // namespace tugline
