#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace tugline {

/// The keys of a batch: a bag for each slot of each example.
struct Bags {
  /// For each key, its row.
  std::span<const uint32_t> positions;
  /// The number of keys in each bag. If it is empty, each bag has one key.
  std::span<const uint32_t> counts;
  bool takes_mean;
  int width;
};

/// Writes a row for each bag. An empty one gives zeros.
void pool(const Bags& bags, const float* rows, float* pooled);
/// Adds each bag's gradient to that of its rows, in the order of the keys.
void unpool(const Bags& bags, const float* pooled_gradients, float* row_gradients);

/// Sums the gradients that several workers send for one row, in their given order.
class GradientMerger {
 public:
  GradientMerger(size_t cache_rows, int width) : width_(width), merged_at_(cache_rows, kAbsent) {}

  void merge(std::span<const uint32_t> indices, const float* gradients);

  /// No index repeats.
  std::span<const uint32_t> indices() const { return indices_; }
  const float* gradients() const { return gradients_.data(); }

 private:
  static constexpr uint32_t kAbsent = ~uint32_t{0};

  int width_;
  std::vector<uint32_t> merged_at_;
  std::vector<uint32_t> indices_;
  std::vector<float> gradients_;
};

}  // namespace tugline
