#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/kernels/cpu/halves.h"

/// The matmul's micro-kernels. Each keeps a tile of the result in registers, and sums each element
/// over the depth in order, from zero.
///
/// They are compiled once for each weight format's `Reader`, so that strides can be constants:
/// - `Number` is the type of a panel's elements.
/// - `left_stride()` and `right_stride()` are the row strides of the left operand and of a panel.
/// - `prefetch_weight()` is called once in `kDepthPerPrefetch` steps of the depth.
/// - `prefetch_result()` is called with the offset of each cache line of a tile, before its sums.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

/// A tile is up to this many rows of one panel.
inline constexpr int64_t kTileRows = kSimdWidth == 16 ? 12 : 6;
inline constexpr int64_t kPanelWidth = 2 * kSimdWidth;
inline constexpr int64_t kCacheLineFloats = 16;
inline constexpr int64_t kDepthPerPrefetch = 16;

/// One block of a matmul: the left operand times some panels, over part of the depth.
struct Block {
  const float* left;
  const void* right;
  int64_t panel_stride;
  int64_t depth;
  int64_t columns;
  MutableMatrix result;
  /// What the sums are added to: the result, a bias with a row stride of 0, or nothing if null.
  Matrix start;
};

/// Starts a block at `column` of the result, which already holds the sums over `done` of the depth.
inline Block block_at(const Matmul& m, const float* bias, int64_t done, int64_t column) {
  Block b{};
  b.result = {m.result.data + column, m.result.row_stride, 1};
  if (done > 0 || m.epilogue.accumulates) {
    b.start = {b.result.data, b.result.row_stride, 1};
  } else {
    b.start.data = offset_by(bias, column);
  }
  return b;
}

template <int64_t kRows>
using Tile = std::array<Floats, 2 * kRows>;

template <int64_t kRows, class Number>
TUGLINE_SIMD_INLINE void add_outer_product(Tile<kRows>& sums, const float* left,
                                           int64_t left_stride, const Number* right) {
  const Floats low = load(right);
  const Floats high = load(right + kSimdWidth);
#pragma GCC unroll 12
  for (int64_t i = 0; i < kRows; ++i) {
    sums[2 * i] += left[i * left_stride] * low;
    sums[2 * i + 1] += left[i * left_stride] * high;
  }
}

/// Stores the first `count` columns of a tile.
TUGLINE_SIMD inline void store_edge(const float* tile, int64_t rows, int64_t count,
                                    const float* start, int64_t start_stride, float* result,
                                    int64_t result_stride) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < count; ++j) {
      const float sum = tile[i * kPanelWidth + j];
      result[i * result_stride + j] = start != nullptr ? sum + start[i * start_stride + j] : sum;
    }
  }
}

template <int64_t kRows>
TUGLINE_SIMD_INLINE void store_tile(const Block& b, Tile<kRows>& sums, int64_t column) {
  if (column + kPanelWidth > b.columns) {
    std::array<float, kRows * kPanelWidth> tile;  // NOLINT(*-member-init)
#pragma GCC unroll 24
    for (int64_t i = 0; i < 2 * kRows; ++i) store(&tile[i * kSimdWidth], sums[i]);
    return store_edge(tile.data(), kRows, b.columns - column, offset_by(b.start.data, column),
                      b.start.row_stride, b.result.data + column, b.result.row_stride);
  }
  if (b.start.data != nullptr) {
#pragma GCC unroll 24
    for (int64_t i = 0; i < 2 * kRows; ++i)
      sums[i] += load(b.start.row(i / 2) + column + i % 2 * kSimdWidth);
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < 2 * kRows; ++i)
    store(b.result.row(i / 2) + column + i % 2 * kSimdWidth, sums[i]);
}

/// Computes the block's first `kRows` rows.
template <int64_t kRows, class Reader>
TUGLINE_SIMD void multiply_tiles(const Block& block, Reader& shared_reader) {
  // Copies tell the compiler that no store changes them.
  const Block b = block;
  Reader reader = shared_reader;
  const auto* panel = static_cast<const typename Reader::Number*>(b.right);
  for (int64_t column = 0; column < b.columns; column += kPanelWidth, panel += b.panel_stride) {
#pragma GCC unroll 12
    for (int64_t i = 0; i < kRows; ++i) {
      for (int64_t line = 0; line < kPanelWidth; line += kCacheLineFloats)
        Reader::prefetch_result(b, kRows, i * b.result.row_stride + column + line);
    }
    Tile<kRows> sums;
#pragma GCC unroll 24
    for (int64_t i = 0; i < 2 * kRows; ++i) sums[i] = Floats{};
    const float* left = b.left;
    const auto* right = panel;
    int64_t depth = b.depth;
    for (; depth >= kDepthPerPrefetch; depth -= kDepthPerPrefetch) {
      reader.prefetch_weight();
      // If this is unrolled further, GCC spills sums to memory.
#pragma GCC unroll 2
      for (int64_t k = 0; k < kDepthPerPrefetch; ++k, right += reader.right_stride())
        add_outer_product<kRows>(sums, left++, reader.left_stride(), right);
    }
    for (; depth > 0; --depth, right += reader.right_stride())
      add_outer_product<kRows>(sums, left++, reader.left_stride(), right);
    store_tile<kRows>(b, sums, column);
  }
  shared_reader = reader;
}

template <class Reader, size_t... kIndex>
constexpr auto micro_kernels(std::index_sequence<kIndex...> /*rows less one*/) {
  return std::array{&multiply_tiles<kIndex + 1, Reader>...};
}

template <class Reader>
void multiply_block(Block b, int64_t rows, Reader reader) {
  static constexpr auto kByRows = micro_kernels<Reader>(std::make_index_sequence<kTileRows>());
  for (int64_t calls = ceil_div(rows, kTileRows); calls > 0; --calls) {
    // The heights are even, because a thin tile cannot keep the FMA units busy.
    const int64_t height = rows == calls * kTileRows ? kTileRows : ceil_div(rows, calls);
    kByRows[height - 1](b, reader);
    rows -= height;
    b.left += height * reader.left_stride();
    b.result.data = b.result.row(height);
    b.start.data = offset_by(b.start.data, height * b.start.row_stride);
  }
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
