#include "runtime/ir/data_flow.h"

namespace tugline {

DataFlow::DataFlow(const Ops& ops, const Variables& variables) {
  std::set<int> known;
  std::set<int> written;
  for (const pb::Op& op : ops) {
    const std::vector<int> changes = changes_of(op);
    if (op.type() == kZeroGradientOp) known.insert(changes.begin(), changes.end());
    for (const auto& indices : {inputs_of(op), changes}) {
      for (const int index : indices) {
        const bool is_constant = variables[index].kind() == pb::Variable::CONSTANT;
        if (!is_constant && known.insert(index).second) reads.push_back(index);
      }
    }
    for (const int index : changes) changed_storages.insert(variables[index].storage());
    for (const auto& indices : {outputs_of(op), changes}) {
      for (const int index : indices) {
        known.insert(index);
        if (written.insert(index).second) writes.push_back(index);
        const bool is_state = variables[index].kind() == pb::Variable::STATE;
        if (is_state && op.role() != pb::OPTIMIZE) written_buffers.insert(index);
      }
    }
  }
}

}  // namespace tugline
