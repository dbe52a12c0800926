#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "runtime/kernels/cpu/copy_block.h"
#include "runtime/kernels/cpu/multiply_by_dots.h"

/// A matrix product for the shapes of a micro-batch, where a weight is used too few times to pay
/// for waiting for it. So the next block of the right factor is fetched while this one is
/// multiplied, and with very few rows it is not copied at all.
namespace tugline::vector::TUGLINE_LANES_NAME {

/// A tile of the result is this many rows of one panel, and stays in registers.
inline constexpr int64_t kTileRows = kLanes == 16 ? 12 : 6;
inline constexpr int64_t kPanelColumns = 2 * kLanes;
inline constexpr int64_t kLineFloats = 16;
/// A strip of the left factor then stays in the first-level cache, and a block of the right factor
/// in the second.
inline constexpr int64_t kMostDepth = 256;
inline constexpr int64_t kBlockFloats = int64_t{48} * 1024;
/// So much of the result stays in the last-level cache from one block of the depth to the next.
inline constexpr int64_t kMostRows = 1032;
inline constexpr int64_t kMostColumns = 2048;
/// Not a power of two, or a strip's rows would compete for the same sets of the cache.
inline constexpr int64_t kLeftPitch = kMostDepth + kLineFloats;
/// Up to here the copy of the left factor shares the second-level cache, and blocks are narrow.
inline constexpr int64_t kCachedRows = 288;
inline constexpr int64_t kNarrowColumns = 128;
inline constexpr int64_t kFewRows = 12;
inline constexpr int64_t kDepthInPlace = 64;
inline constexpr int64_t kWidthInPlace = 256;
inline constexpr int64_t kDepthPerFetch = 16;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// The size of parts that are about equal, at most `most`, and multiples of `unit`.
constexpr int64_t even_part(int64_t size, int64_t most, int64_t unit) {
  return divide_up(size, divide_up(size, most) * unit) * unit;
}

/// Asks for a block of memory, a few lines at a time.
class Fetcher {
 public:
  Fetcher() = default;
  Fetcher(Matrix block, int64_t rows, int64_t columns, int64_t steps) {
    if (block.column_stride != 1) {
      block = block.transposed();
      std::swap(rows, columns);
    }
    if (block.column_stride != 1 || rows <= 0 || columns <= 0) return;
    run_ = block.data;
    stride_ = block.row_stride;
    runs_ = rows;
    // A run that starts inside a line ends in one more.
    length_ = columns + (stride_ % kLineFloats == 0 ? 0 : kLineFloats - 1);
    lines_per_step_ = divide_up(rows * divide_up(length_, kLineFloats), steps);
  }

  __attribute__((always_inline)) void step() {
    for (int64_t i = 0; i < lines_per_step_ && runs_ > 0; ++i) {
      __builtin_prefetch(run_ + offset_, 0, 2);
      offset_ += kLineFloats;
      if (offset_ < length_) continue;
      offset_ = 0;
      run_ += stride_;
      --runs_;
    }
  }

 private:
  const float* run_ = nullptr;
  int64_t offset_ = 0, length_ = 0, stride_ = 0, runs_ = 0, lines_per_step_ = 0;
};

/// Rows of the left factor's copy, times a block of panels.
struct Strip {
  const float* left;
  const float* right;
  /// From a row of a panel to its next, and from a panel to the next.
  int64_t right_pitch;
  int64_t panel_pitch;
  int64_t depth;
  int64_t columns;
  float* result;
  int64_t result_stride;
  /// What the product is added to: the result, a bias with a stride of 0, or null.
  const float* start;
  int64_t start_stride;
};

template <int64_t kRows>
using Tile = std::array<Floats, 2 * kRows>;

template <int64_t kRows>
TUGLINE_INLINE_ON_LANES void add_outer_product(Tile<kRows>& sums, const float* left,
                                               const float* right) {
  const Floats low = load(right);
  const Floats high = load(right + kLanes);
#pragma GCC unroll 12
  for (int64_t i = 0; i < kRows; ++i) {
    sums[2 * i] += left[i * kLeftPitch] * low;
    sums[2 * i + 1] += left[i * kLeftPitch] * high;
  }
}

TUGLINE_ON_LANES inline void put_part_of_tile(const Strip& strip, const float* tile, int64_t rows,
                                              int64_t first) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t column = first; column < strip.columns; ++column) {
      const float sum = tile[i * kPanelColumns + column - first];
      strip.result[i * strip.result_stride + column] =
          strip.start != nullptr ? sum + strip.start[i * strip.start_stride + column] : sum;
    }
  }
}

template <int64_t kRows>
TUGLINE_INLINE_ON_LANES void put_tile(const Strip& strip, Tile<kRows>& sums, int64_t column) {
  if (column + kPanelColumns > strip.columns) {
    std::array<float, kRows * kPanelColumns> tile;  // NOLINT(*-member-init)
#pragma GCC unroll 24
    for (int64_t i = 0; i < 2 * kRows; ++i) store(&tile[i * kLanes], sums[i]);
    return put_part_of_tile(strip, tile.data(), kRows, column);
  }
  if (strip.start != nullptr) {
#pragma GCC unroll 24
    for (int64_t i = 0; i < 2 * kRows; ++i)
      sums[i] += load(strip.start + i / 2 * strip.start_stride + column + i % 2 * kLanes);
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < 2 * kRows; ++i)
    store(strip.result + i / 2 * strip.result_stride + column + i % 2 * kLanes, sums[i]);
}

template <int64_t kRows>
TUGLINE_ON_LANES void multiply_strip(const Strip& given, Fetcher& shared_fetcher) {
  // Copies, so that the compiler knows that no store changes them.
  const Strip strip = given;
  Fetcher fetcher = shared_fetcher;
  const float* panel = strip.right;
  for (int64_t column = 0; column < strip.columns; column += kPanelColumns) {
    // The tile below, which the next strip makes.
#pragma GCC unroll 12
    for (int64_t i = kRows; i < 2 * kRows; ++i) {
      for (int64_t line = 0; line < kPanelColumns; line += kLineFloats)
        __builtin_prefetch(strip.result + i * strip.result_stride + column + line, 1, 2);
    }
    Tile<kRows> sums;
#pragma GCC unroll 24
    for (int64_t i = 0; i < 2 * kRows; ++i) sums[i] = Floats{};
    const float* left = strip.left;
    const float* right = panel;
    int64_t depth = strip.depth;
    for (; depth >= kDepthPerFetch; depth -= kDepthPerFetch) {
      fetcher.step();
      // Unrolled further, GCC spills sums to memory.
#pragma GCC unroll 2
      for (int64_t k = 0; k < kDepthPerFetch; ++k, right += strip.right_pitch)
        add_outer_product<kRows>(sums, left++, right);
    }
    for (; depth > 0; --depth, right += strip.right_pitch)
      add_outer_product<kRows>(sums, left++, right);
    put_tile<kRows>(strip, sums, column);
    panel += strip.panel_pitch;
  }
  shared_fetcher = fetcher;
}

template <size_t... kIndex>
constexpr auto strip_kernels(std::index_sequence<kIndex...> /*rows less one*/) {
  return std::array{&multiply_strip<kIndex + 1>...};
}

/// `next` is the right factor's block to fetch meanwhile, of these sizes.
inline void multiply_block(Strip strip, int64_t rows, Matrix next, int64_t next_depth,
                           int64_t next_columns) {
  static constexpr auto kByRows = strip_kernels(std::make_index_sequence<kTileRows>());
  int64_t strips = divide_up(rows, kTileRows);
  const int64_t steps = strips * divide_up(strip.columns, kPanelColumns) *
                        std::max<int64_t>(strip.depth / kDepthPerFetch, 1);
  Fetcher fetcher(next, next_depth, next_columns, steps);
  for (; strips > 0; --strips) {
    // Of even heights, because a thin tile cannot keep the multipliers busy.
    const int64_t height = divide_up(rows, strips);
    kByRows[height - 1](strip, fetcher);
    rows -= height;
    strip.left += height * kLeftPitch;
    strip.result += height * strip.result_stride;
    if (strip.start != nullptr) strip.start += height * strip.start_stride;
  }
}

/// A thread's copies of the factors. Only what it uses of them is ever in memory.
struct alignas(64) Copies {
  std::array<float, kMostRows * kLeftPitch> left;
  std::array<float, kBlockFloats> right;

  static Copies& of_this_thread() {
    thread_local const auto copies = std::make_unique_for_overwrite<Copies>();
    return *copies;
  }
};

TUGLINE_ON_LANES inline void copy_panels(Matrix block, int64_t depth, int64_t columns,
                                         float* panels) {
  const int64_t whole = columns / kPanelColumns * kPanelColumns;
  if (block.column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      const float* row = block.data + k * block.row_stride;
      for (int64_t column = 0; column < whole; column += kPanelColumns) {
        float* target = panels + column * depth + k * kPanelColumns;
        store(target, load(row + column));
        store(target + kLanes, load(row + column + kLanes));
      }
    }
  } else {
    for (int64_t column = 0; column < whole; column += kPanelColumns)
      copy_block(block.from(0, column), depth, kPanelColumns, panels + column * depth,
                 kPanelColumns);
  }
  if (whole == columns) return;
  // Stale numbers in the spare lanes might be denormal, and slow.
  std::fill_n(panels + whole * depth, depth * kPanelColumns, 0.F);
  copy_block(block.from(0, whole), depth, columns - whole, panels + whole * depth, kPanelColumns);
}

/// For the columns from `column` on, with `done` of the depth in the result already.
inline Strip strip_at(const Multiplication& p, int64_t done, int64_t column) {
  Strip strip{};
  strip.result = p.result.data + column;
  strip.result_stride = p.result.row_stride;
  if (done == 0 && p.bias != nullptr) {
    strip.start = p.bias + column;
  } else if (done > 0 || p.adds) {
    strip.start = strip.result;
    strip.start_stride = strip.result_stride;
  }
  return strip;
}

/// Goes through the right factor in blocks of these sizes. It reads them `in_place`, or else
/// copies each into panels.
inline void multiply_by_blocks(const Multiplication& p, int64_t most_depth, int64_t width,
                               bool in_place) {
  Copies& copies = Copies::of_this_thread();
  for (int64_t done = 0; done < p.depth; done += most_depth) {
    const int64_t depth = std::min(most_depth, p.depth - done);
    copy_block(p.left.from(0, done), p.rows, depth, copies.left.data(), kLeftPitch);
    for (int64_t column = 0; column < p.columns; column += width) {
      const Matrix block = p.right.from(done, column);
      Strip strip = strip_at(p, done, column);
      strip.left = copies.left.data();
      strip.right = in_place ? block.data : copies.right.data();
      strip.right_pitch = in_place ? block.row_stride : kPanelColumns;
      strip.panel_pitch = in_place ? kPanelColumns : depth * kPanelColumns;
      strip.depth = depth;
      strip.columns = std::min(width, p.columns - column);
      if (!in_place) copy_panels(block, depth, strip.columns, copies.right.data());
      const bool wraps = column + width >= p.columns;
      const int64_t next_row = wraps ? done + depth : done;
      const int64_t next_column = wraps ? 0 : column + width;
      multiply_block(strip, p.rows, p.right.from(next_row, next_column),
                     std::min(depth, p.depth - next_row), std::min(width, p.columns - next_column));
    }
  }
}

inline void multiply_by_copies(const Multiplication& p) {
  const int64_t most_depth = std::min(p.depth, even_part(p.depth, kMostDepth, kDepthPerFetch));
  const int64_t widest = kBlockFloats / most_depth / kPanelColumns * kPanelColumns;
  const bool is_narrow = p.rows <= kCachedRows && 2 * p.depth > kMostDepth;
  // Few rows are soon through a block, and then wait less for a smaller one.
  const int64_t narrow = p.rows <= 2 * kFewRows ? kNarrowColumns / 2 : kNarrowColumns;
  const int64_t width = is_narrow ? narrow : even_part(p.columns, widest, kPanelColumns);
  multiply_by_blocks(p, most_depth, width, false);
}

inline void multiply(const Multiplication& product) {
  if (product.rows <= kFewRows && product.right.column_stride == 1 &&
      product.columns % kPanelColumns == 0) {
    const int64_t width = even_part(product.columns, kWidthInPlace, kPanelColumns);
    return multiply_by_blocks(product, kDepthInPlace, width, true);
  }
  if (product.rows <= kFewRows && can_multiply_by_dots(product)) return multiply_by_dots(product);
  const int64_t height = even_part(product.rows, kMostRows, kTileRows);
  const int64_t width = even_part(product.columns, kMostColumns, kNarrowColumns);
  for (int64_t row = 0; row < product.rows; row += height) {
    for (int64_t column = 0; column < product.columns; column += width)
      multiply_by_copies(product.part(row, height, column, width));
  }
}

}  // namespace tugline::vector::TUGLINE_LANES_NAME
