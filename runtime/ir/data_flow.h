#pragma once

#include <set>
#include <vector>

#include "runtime/ir/ops.h"

namespace tugline {

/// What a list of ops takes from those before it, and leaves for those after it.
struct DataFlow {
  DataFlow(const Ops& ops, const Variables& variables);

  /// What it reads before it writes it, in the order of first use. Constants are not among them.
  std::vector<int> reads;
  /// What it makes or changes, in the order of first write.
  std::vector<int> writes;
  /// The memory that it changes in place.
  std::set<int> changed_storages;
  /// The state that ops other than an optimiser's change.
  std::set<int> written_buffers;
};

}  // namespace tugline
