#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "runtime/compiler/sharding/sizes.h"

namespace tugline::sharding {

using Range = std::pair<int64_t, int64_t>;

/// Which indices of one dimension a rank holds. The dimension is `pieces`, one after another,
/// `repeats` times, and a rank holds the same fraction of each piece. Fused queries, keys and
/// values are three pieces; batch and heads in one dimension are the heads, once for each row.
struct Split {
  int dim = 0;
  Size repeats = {};
  /// Never several equal ones.
  std::vector<int64_t> pieces = {};
  /// The op at which it began.
  int start = 0;

  int64_t period() const;
  Split on(int other_dim) const { return {other_dim, repeats, pieces, start}; }
  bool has_layout_of(const Split& other) const {
    return dim == other.dim && repeats == other.repeats && pieces == other.pieces;
  }
};

Split split_into(const std::vector<int64_t>& pieces, int dim, int start);

/// The same elements after a view, if one dimension then tells whose they are.
std::optional<Split> viewed(const Split& split, const Shape& before, const Shape& after);

/// Of a range of its dimension, if that is made of whole pieces.
std::optional<Split> cut_to(const Split& split, Range range);

/// What each result of a `kCut` op takes of a dimension of fixed size. Empty if that varies, or has
/// gaps.
std::vector<Range> ranges_taken(const pb::Op& op, const Axes& axes, const Variables& variables);

}  // namespace tugline::sharding
