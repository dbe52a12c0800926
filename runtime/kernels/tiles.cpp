#include "runtime/kernels/tiles.h"

#include <ATen/native/CPUBlas.h>

#include <algorithm>
#include <array>

#include "runtime/kernels/cpu/simd.h"

namespace tugline {
namespace {

namespace lanes = vector::avx2;

static_assert(kStripColumns == 2 * lanes::kLanes);

// So much of a panel, and of the tile's rows, stays in the second-level cache.
constexpr int64_t kDepthAtOnce = 768;
// The next panel is fetched in this many parts, each while one block of rows is multiplied.
constexpr int64_t kFetchParts = 8;

template <Activation kActivation>
TUGLINE_INLINE_ON_LANES void finish_lanes(const Product& p, int64_t row, int64_t column,
                                          int64_t count) {
  const int64_t offset = row * p.columns + column;
  lanes::Floats x = lanes::load(p.result + offset, count);
  if (p.bias != nullptr) x += lanes::load(p.bias + column, count);
  if constexpr (kActivation == Activation::kRelu) x = lanes::at_least(x, 0);
  if constexpr (kActivation == Activation::kSilu) x = lanes::gated(x, x);
  if constexpr (kActivation == Activation::kGelu) x = lanes::gelu(x);
  if constexpr (kActivation == Activation::kTanhGelu) x = lanes::tanh_gelu(x);
  if (p.addend != nullptr) x += lanes::load(p.addend + offset, count);
  lanes::store(p.result + offset, x, count);
}

template <Activation kActivation>
TUGLINE_ON_LANES void finish_as(const Product& product, const Tile& tile) {
  // Copies, so that the compiler knows that no store changes them.
  const Product p = product;
  const auto [top, bottom, left, right] = tile;
  for (int64_t row = top; row < bottom; ++row) {
    int64_t column = left;
    for (; column + lanes::kLanes <= right; column += lanes::kLanes) {
      finish_lanes<kActivation>(p, row, column, lanes::kLanes);
    }
    if (column < right) finish_lanes<kActivation>(p, row, column, right - column);
  }
}

/// Applies the bias, the activation and the addend.
void finish(const Product& p, const Tile& tile) {
  static constexpr std::array kWays{finish_as<Activation::kNone>, finish_as<Activation::kRelu>,
                                    finish_as<Activation::kSilu>, finish_as<Activation::kGelu>,
                                    finish_as<Activation::kTanhGelu>};
  kWays.at(static_cast<size_t>(p.activation))(p, tile);
}

/// Puts the first `count` of two vectors at `target`, or adds them to what is there.
TUGLINE_INLINE_ON_LANES void put_strip(float* target, lanes::Floats low, lanes::Floats high,
                                       int64_t count, bool adds) {
  if (count >= kStripColumns) {
    lanes::store(target, adds ? low + lanes::load(target) : low);
    target += lanes::kLanes;
    lanes::store(target, adds ? high + lanes::load(target) : high);
    return;
  }
  std::array<float, kStripColumns> both{};
  lanes::store(both.data(), low);
  lanes::store(both.data() + lanes::kLanes, high);
  for (int64_t i = 0; i < count; ++i) target[i] = adds ? target[i] + both[i] : both[i];
}

/// One row is bound by memory, which is faster when it is read in several places at once.
TUGLINE_ON_LANES void multiply_one_row(const Product& p, const Tile& tile) {
  constexpr int64_t kStrips = 6;
  const float* row = p.rows + tile.top * p.depth;
  for (int64_t left = tile.left; left < tile.right; left += kStrips * kStripColumns) {
    std::array<const float*, kStrips> strips{};
    for (int64_t i = 0; i < kStrips; ++i) {
      const int64_t start = left + i * kStripColumns;
      strips[i] = p.column(start < tile.right ? start : left);
    }
    std::array<lanes::Floats, 2 * kStrips> sums{};
    for (int64_t k = 0; k < p.depth; ++k) {
#pragma GCC unroll 6
      for (int64_t i = 0; i < kStrips; ++i) {
        const float* line = strips[i] + k * p.width;
        sums[2 * i] += row[k] * lanes::load(line);
        sums[2 * i + 1] += row[k] * lanes::load(line + lanes::kLanes);
      }
    }
#pragma GCC unroll 6
    for (int64_t i = 0; i < kStrips; ++i) {
      const int64_t start = std::min(left + i * kStripColumns, tile.right);
      put_strip(p.result + tile.top * p.columns + start, sums[2 * i], sums[2 * i + 1],
                tile.right - start, false);
    }
  }
}

template <int64_t kRows>
TUGLINE_INLINE_ON_LANES void add_outer_product(std::array<lanes::Floats, 2 * kRows>& sums,
                                               const float* column, int64_t stride,
                                               const float* line) {
  const lanes::Floats low = lanes::load(line);
  const lanes::Floats high = lanes::load(line + lanes::kLanes);
#pragma GCC unroll 6
  for (int64_t i = 0; i < kRows; ++i) {
    sums[2 * i] += column[i * stride] * low;
    sums[2 * i + 1] += column[i * stride] * high;
  }
}

/// `kRows` rows times `depth` rows of one panel, from row `done` on. Meanwhile it fetches one part
/// of a panel from `ahead`.
template <int64_t kRows>
TUGLINE_ON_LANES void multiply_block(const Product& p, const Tile& block, int64_t done,
                                     int64_t depth, const float* ahead) {
  const int64_t stride = p.depth;
  const float* rows = p.rows + block.top * stride + done;
  const float* panel = p.panels + block.left * stride + done * kStripColumns;
  const int64_t corner = block.top * p.columns + block.left;
  for (int64_t i = 0; i < kRows; ++i) {
    __builtin_prefetch(p.result + corner + i * p.columns, 1);
    if (p.addend != nullptr) __builtin_prefetch(p.addend + corner + i * p.columns);
  }
  std::array<lanes::Floats, 2 * kRows> sums{};
  int64_t k = 0;
  for (; k + kFetchParts <= depth; k += kFetchParts) {
    __builtin_prefetch(ahead + k * (kStripColumns / kFetchParts), 0, 2);
#pragma GCC unroll 8
    for (int64_t i = 0; i < kFetchParts; ++i) {
      add_outer_product<kRows>(sums, rows + k + i, stride, panel + (k + i) * kStripColumns);
    }
  }
  for (; k < depth; ++k)
    add_outer_product<kRows>(sums, rows + k, stride, panel + k * kStripColumns);
#pragma GCC unroll 6
  for (int64_t i = 0; i < kRows; ++i) {
    put_strip(p.result + corner + i * p.columns, sums[2 * i], sums[2 * i + 1],
              block.right - block.left, done > 0);
  }
}

/// Unlike oneDNN's, these loops fetch the next panel early, and finish each block while it is in
/// the first-level cache.
void multiply_strips(const Product& p, const Tile& tile, int64_t done, int64_t depth) {
  static constexpr std::array kByRows{multiply_block<1>, multiply_block<2>, multiply_block<3>,
                                      multiply_block<4>, multiply_block<5>, multiply_block<6>};
  for (int64_t left = tile.left; left < tile.right; left += kStripColumns) {
    const int64_t right = std::min(left + kStripColumns, tile.right);
    const float* next = p.column(right < p.columns ? right : left) + done * kStripColumns;
    for (int64_t top = tile.top; top < tile.bottom; top += kRowsAtOnce) {
      const Tile block{top, std::min(top + kRowsAtOnce, tile.bottom), left, right};
      const int64_t part = std::min((top - tile.top) / kRowsAtOnce, kFetchParts - 1);
      kByRows[block.bottom - top - 1](p, block, done, depth,
                                      next + part * depth * (kStripColumns / kFetchParts));
      if (done + depth == p.depth) finish(p, block);
    }
  }
}

void multiply_by_onednn(const Product& p, const Tile& tile, int64_t done, int64_t depth) {
  for (int64_t left = tile.left; left < tile.right; left += p.width) {
    at::native::cpublas::brgemm(tile.bottom - tile.top, std::min(p.width, tile.right - left), depth,
                                p.depth, p.width, p.columns, done > 0,
                                p.rows + tile.top * p.depth + done, p.column(left) + done * p.width,
                                p.result + tile.top * p.columns + left, false);
  }
  if (done + depth == p.depth) finish(p, tile);
}

}  // namespace

void compute_tile(const Product& product, const Tile& tile) {
  if (tile.bottom - tile.top == 1) {
    multiply_one_row(product, tile);
    return finish(product, tile);
  }
  const auto multiply = product.width == kStripColumns ? multiply_strips : multiply_by_onednn;
  for (int64_t done = 0; done < product.depth; done += kDepthAtOnce) {
    multiply(product, tile, done, std::min(kDepthAtOnce, product.depth - done));
  }
}

}  // namespace tugline
