#include "runtime/ir/placement.h"

#include <algorithm>
#include <numeric>

namespace tugline::ir {

Placement Placement::in_blocks(int dim, const std::vector<int64_t>& blocks, int origin) {
  const bool are_equal = std::ranges::count(blocks, blocks.front()) == std::ssize(blocks);
  Placement placement = sharded(dim, are_equal ? std::ssize(blocks) : 1);
  placement.blocks = are_equal ? std::vector{blocks.front()} : blocks;
  placement.origin = origin;
  return placement;
}

int64_t Placement::period() const { return std::reduce(blocks.begin(), blocks.end()); }

std::optional<Placement> after_view(const Placement& placement, const SymShape& before,
                                    const SymShape& after) {
  // In memory order the pattern comes `count` times, and is `length` elements long. The view must
  // keep one of the two, and then it keeps the other.
  const SymSize count = product_of(before, 0, placement.dim) * placement.repeats;
  const SymSize length =
      SymSize{placement.period()} * product_of(before, placement.dim + 1, std::ssize(before));
  for (int dim = 0; dim < std::ssize(after); ++dim) {
    std::optional<SymSize> repeats = count / product_of(after, 0, dim);
    std::optional<SymSize> period = repeats ? after[dim] / *repeats : std::nullopt;
    if (!period || !period->is_static()) {
      period = length / product_of(after, dim + 1, std::ssize(after));
      repeats = period ? after[dim] / *period : std::nullopt;
    }
    if (!repeats || !period || !period->is_static() || period->factor < 2) continue;
    Placement result = placement.on(dim);
    result.repeats = *repeats;
    for (int64_t& block : result.blocks) {
      if (block * period->factor % placement.period() != 0) return {};
      block = block * period->factor / placement.period();
    }
    return result;
  }
  return {};
}

std::optional<Placement> after_slice(const Placement& placement, Range range) {
  if (!placement.repeats.is_static()) return {};
  std::vector<int64_t> taken;
  int64_t begin = 0;
  for (int64_t i = 0; i < placement.repeats.factor; ++i) {
    for (const int64_t block : placement.blocks) {
      if (begin >= range.first && begin + block <= range.second) taken.push_back(block);
      begin += block;
    }
  }
  if (taken.empty() || std::reduce(taken.begin(), taken.end()) != range.second - range.first)
    return {};
  return Placement::in_blocks(placement.dim, taken, placement.origin);
}

Range even_shard(int64_t count, int shards, int index) {
  const auto first = [&](int64_t i) { return i * (count / shards) + std::min(i, count % shards); };
  return {first(index), first(index + 1)};
}

}  // namespace tugline::ir
