#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/compiler/sharding/axes.h"

namespace tugline::sharding {

/// A size in every request: a number times some unknowns, such as 12 x batch.
struct Size {
  int64_t factor = 1;
  /// Sorted.
  std::vector<int> unknowns = {};

  bool is_fixed() const { return unknowns.empty(); }
  bool operator==(const Size&) const = default;
};
using Shape = std::vector<Size>;

Size operator*(const Size& left, const Size& right);
/// None unless it is a whole number whatever the unknowns are.
std::optional<Size> operator/(const Size& whole, const Size& part);
/// Of the dimensions from `begin` up to `end`.
Size product_of(const Shape& shape, int64_t begin, int64_t end);

/// The shape of each variable. A program holds only the example's sizes, among which a free one
/// may equal the number of heads by chance. `axes` has an entry for each op.
std::vector<Shape> shapes_of(const pb::Program& program,
                             const std::vector<std::optional<Axes>>& axes);

}  // namespace tugline::sharding
