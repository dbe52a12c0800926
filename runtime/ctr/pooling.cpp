#include "runtime/ctr/pooling.h"

#include <algorithm>

#include "runtime/ctr/bag_math.h"
#include "runtime/sparse/common_widths.h"

namespace tugline {
namespace {

/// Calls `visit(bag, row, scale)` for each key.
template <class Visit>
void for_each_key(const Bags& bags, const Visit& visit) {
  if (bags.counts.empty()) {
    for (size_t bag = 0; bag < bags.positions.size(); ++bag) visit(bag, bags.positions[bag], 1.0F);
    return;
  }
  const uint32_t* position = bags.positions.data();
  for (size_t bag = 0; bag < bags.counts.size(); ++bag) {
    const uint32_t count = bags.counts[bag];
    const float scale = share_in_bag(count, bags.takes_mean);
    for (const uint32_t* end = position + count; position != end; ++position)
      visit(bag, *position, scale);
  }
}

}  // namespace

void pool(const Bags& bags, const float* rows, float* pooled) {
  with_width(bags.width, [&](auto width) {
    std::fill_n(pooled, (bags.counts.empty() ? bags.positions : bags.counts).size() * width, 0.0F);
    for_each_key(bags, [&](size_t bag, size_t row, float scale) {
      add_scaled(pooled + bag * width, rows + row * width, scale, width);
    });
  });
}

void unpool(const Bags& bags, const float* pooled_gradients, float* row_gradients) {
  with_width(bags.width, [&](auto width) {
    for_each_key(bags, [&](size_t bag, size_t row, float scale) {
      add_scaled(row_gradients + row * width, pooled_gradients + bag * width, scale, width);
    });
  });
}

void GradientMerger::merge(std::span<const uint32_t> indices, const float* gradients) {
  constexpr size_t kAhead = 16;
  indices_.clear();
  gradients_.assign(indices.size() * width_, 0);
  with_width(width_, [&](auto width) {
    for (size_t i = 0; i < indices.size(); ++i) {
      if (i + kAhead < indices.size()) __builtin_prefetch(&merged_at_[indices[i + kAhead]]);
      uint32_t& merged = merged_at_[indices[i]];
      if (merged == kAbsent) {
        merged = static_cast<uint32_t>(indices_.size());
        indices_.push_back(indices[i]);
      }
      add_scaled(&gradients_[size_t{merged} * width], gradients + i * width, 1, width);
    }
  });
  for (const uint32_t index : indices_) merged_at_[index] = kAbsent;
}

}  // namespace tugline
