#include "runtime/compiler/sharding/split.h"

#include <algorithm>
#include <numeric>

namespace tugline::sharding {

int64_t Split::period() const { return std::reduce(pieces.begin(), pieces.end()); }

Split split_into(const std::vector<int64_t>& pieces, int dim, int start) {
  if (std::ranges::count(pieces, pieces.front()) < std::ssize(pieces)) {
    return {dim, {}, pieces, start};
  }
  return {dim, {std::ssize(pieces)}, {pieces.front()}, start};
}

std::optional<Split> viewed(const Split& split, const Shape& before, const Shape& after) {
  // In memory order the pattern comes `count` times, and is `length` elements long. The view must
  // keep one of the two, which then keeps the other.
  const Size count = product_of(before, 0, split.dim) * split.repeats;
  const Size length = Size{split.period()} * product_of(before, split.dim + 1, std::ssize(before));
  for (int dim = 0; dim < std::ssize(after); ++dim) {
    std::optional<Size> repeats = count / product_of(after, 0, dim);
    std::optional<Size> period = repeats ? after[dim] / *repeats : std::nullopt;
    if (!period || !period->is_fixed()) {
      period = length / product_of(after, dim + 1, std::ssize(after));
      repeats = period ? after[dim] / *period : std::nullopt;
    }
    if (!repeats || !period || !period->is_fixed() || period->factor < 2) continue;
    Split result{dim, *repeats, {}, split.start};
    for (const int64_t piece : split.pieces) {
      if (piece * period->factor % split.period() != 0) return {};
      result.pieces.push_back(piece * period->factor / split.period());
    }
    return result;
  }
  return {};
}

std::optional<Split> cut_to(const Split& split, Range range) {
  if (!split.repeats.is_fixed()) return {};
  std::vector<int64_t> taken;
  int64_t begin = 0;
  for (int64_t i = 0; i < split.repeats.factor; ++i) {
    for (const int64_t piece : split.pieces) {
      if (begin >= range.first && begin + piece <= range.second) taken.push_back(piece);
      begin += piece;
    }
  }
  if (taken.empty() || std::reduce(taken.begin(), taken.end()) != range.second - range.first) {
    return {};
  }
  return split_into(taken, split.dim, split.start);
}

std::vector<Range> ranges_taken(const pb::Op& op, const Axes& axes, const Variables& variables) {
  if (inputs_of(op).size() != 1) return {};
  const int dim = axes.inputs[0].dim_of(kWhole);
  int64_t begin = 0;
  if (plain_name(op) == "slice") {
    if (op.arguments(4).integer() != 1) return {};
    const int64_t size = variables[axes.inputs[0].variable].sizes(dim);
    begin = op.arguments(2).integer();
    begin = std::clamp<int64_t>(begin < 0 ? begin + size : begin, 0, size);
  }
  std::vector<Range> ranges;
  for (const Operand& output : axes.outputs) {
    ranges.emplace_back(begin, begin + variables[output.variable].sizes(dim));
    begin = ranges.back().second;
  }
  return ranges;
}

}  // namespace tugline::sharding
