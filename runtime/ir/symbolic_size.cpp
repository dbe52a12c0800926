#include "runtime/ir/symbolic_size.h"

#include <algorithm>
#include <iterator>

namespace tugline::ir {

SymSize operator*(const SymSize& left, const SymSize& right) {
  SymSize product{left.factor * right.factor};
  std::ranges::merge(left.symbols, right.symbols, std::back_inserter(product.symbols));
  return product;
}

std::optional<SymSize> operator/(const SymSize& whole, const SymSize& part) {
  if (part.factor <= 0 || whole.factor % part.factor != 0) return {};
  if (!std::ranges::includes(whole.symbols, part.symbols)) return {};
  SymSize quotient{whole.factor / part.factor};
  std::ranges::set_difference(whole.symbols, part.symbols, std::back_inserter(quotient.symbols));
  return quotient;
}

SymSize product_of(const SymShape& shape, int64_t begin, int64_t end) {
  SymSize product;
  for (int64_t dim = begin; dim < end; ++dim) product = product * shape[dim];
  return product;
}

}  // namespace tugline::ir
