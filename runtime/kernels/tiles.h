#pragma once

#include <cstdint>

/// The arithmetic of `packed_product`, for one thread and one tile of the result.
namespace tugline {

enum class Activation : uint8_t { kNone, kRelu, kSilu, kGelu, kTanhGelu };

/// The width of the panels that our own loops multiply: one cache line. oneDNN gets wider ones.
inline constexpr int64_t kStripColumns = 16;
/// Both keep this many rows of the result in registers.
inline constexpr int64_t kRowsAtOnce = 6;

/// One call's operands, all dense. The bias and the addend may be null.
struct Product {
  const float* rows;
  const float* panels;
  const float* bias;
  const float* addend;
  float* result;
  int64_t depth;
  int64_t columns;
  int64_t width;
  Activation activation;

  /// Its next element is `width` further on.
  const float* column(int64_t index) const {
    return panels + index / width * depth * width + index % width;
  }
};

/// It starts at a panel's first column, and excludes `bottom` and `right`.
struct Tile {
  int64_t top;
  int64_t bottom;
  int64_t left;
  int64_t right;
};

/// Only where `vector::are_fast()`.
void compute_tile(const Product& product, const Tile& tile);

}  // namespace tugline
