#include "runtime/data/examples.h"

#include <algorithm>
#include <span>

namespace tugline {

size_t Examples::bytes() const {
  return std::span(labels).size_bytes() + std::span(weights).size_bytes() +
         std::span(dense).size_bytes() + std::span(offsets).size_bytes() +
         std::span(keys).size_bytes();
}

void Examples::append(const Examples& from, size_t row) {
  slots = from.slots;
  dense_width = from.dense_width;
  labels.push_back(from.labels[row]);
  if (!from.weights.empty()) weights.push_back(from.weights[row]);
  if (!from.ids.empty()) ids.push_back(from.ids[row]);
  const auto values = std::span(from.dense).subspan(row * dense_width, dense_width);
  dense.insert(dense.end(), values.begin(), values.end());
  const auto bounds = std::span(from.offsets).subspan(row * slots, slots + 1);
  const uint32_t shift = offsets.back() - bounds.front();
  offsets.resize(offsets.size() + slots);
  std::ranges::transform(bounds.subspan(1), offsets.end() - slots,
                         [shift](uint32_t offset) { return offset + shift; });
  keys.insert(keys.end(), from.keys.begin() + bounds.front(), from.keys.begin() + bounds.back());
}

}  // namespace tugline
