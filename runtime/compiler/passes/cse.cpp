#include <unordered_map>

#include "runtime/compiler/passes/freezing_passes.h"

namespace tugline {

void merge_repeats(Drafts& drafts) {
  for (const Draft& draft : drafts) {
    std::unordered_map<std::string, std::vector<int>> first_results;
    std::unordered_map<int, int> originals;
    for (pb::Op& op : draft.ops()) {
      renumber(op, [&](int index) {
        const auto found = originals.find(index);
        return found == originals.end() ? index : found->second;
      });
      if (!draft.is_pure(op)) continue;
      const std::vector<int> outputs = outputs_of(op);
      const auto [first, is_new] = first_results.emplace(draft.fingerprint(op), outputs);
      if (is_new) continue;
      for (size_t i = 0; i < outputs.size(); ++i) originals[outputs[i]] = first->second.at(i);
      op.Clear();
    }
  }
}

}  // namespace tugline
