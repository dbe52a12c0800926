#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace tugline::ir {

/// A size that holds for every input: a number times some symbols, such as 12 x batch.
struct SymSize {
  int64_t factor = 1;
  /// They are sorted, and may repeat.
  std::vector<int> symbols = {};

  bool is_static() const { return symbols.empty(); }
  bool operator==(const SymSize&) const = default;
};
using SymShape = std::vector<SymSize>;

SymSize operator*(const SymSize& left, const SymSize& right);
/// Returns nothing unless the quotient is an integer for all values of the symbols.
std::optional<SymSize> operator/(const SymSize& whole, const SymSize& part);
/// Multiplies the dimensions from `begin` up to `end`.
SymSize product_of(const SymShape& shape, int64_t begin, int64_t end);

}  // namespace tugline::ir
