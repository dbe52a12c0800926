#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "runtime/kernels/cpu/copy_block.h"
#include "runtime/kernels/cpu/epilogue.h"
#include "runtime/kernels/cpu/matmul_dots.h"
#include "runtime/kernels/cpu/micro_kernels.h"

/// Cache blocking for a strided float32 weight. In a micro-batch a weight is used too few times to
/// hide the wait for memory, so its next block is prefetched while this one is multiplied.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

/// At this depth, a tile's rows of the left operand stay in the L1 cache.
inline constexpr int64_t kMaxDepth = 256;
/// With a power of two, the rows of the left operand's copy would compete for the same cache sets.
inline constexpr int64_t kLeftStride = kMaxDepth + kCacheLineFloats;
/// A block of the weight stays in the L2 cache.
inline constexpr int64_t kBlockFloats = int64_t{48} * 1024;
/// This much of the result stays in the last-level cache from one depth block to the next.
inline constexpr int64_t kMaxRows = 1032;
inline constexpr int64_t kMaxColumns = 2048;
/// Up to this many rows, the left operand's copy shares the L2 cache, so blocks are narrow.
inline constexpr int64_t kCachedRows = 288;
inline constexpr int64_t kNarrowColumns = 128;
/// Up to this many rows, a strided weight is not worth copying into panels.
inline constexpr int64_t kFewRows = 12;
inline constexpr int64_t kDepthInPlace = 64;
inline constexpr int64_t kWidthInPlace = 256;

/// Reads the left operand's copy. It prefetches the weight's next block into the L2 cache, a few
/// cache lines in each of `steps` calls.
class StridedReader {
 public:
  StridedReader(int64_t right_stride, Matrix next, int64_t rows, int64_t columns, int64_t steps)
      : right_stride_(right_stride) {
    if (next.column_stride != 1) {
      next = next.transposed();
      std::swap(rows, columns);
    }
    if (next.column_stride != 1 || rows <= 0 || columns <= 0) return;
    run_ = next.data;
    stride_ = next.row_stride;
    runs_ = rows;
    // A run that starts inside a cache line touches one more.
    length_ = columns + (stride_ % kCacheLineFloats == 0 ? 0 : kCacheLineFloats - 1);
    lines_per_step_ = ceil_div(rows * ceil_div(length_, kCacheLineFloats), steps);
  }

  static int64_t left_stride() { return kLeftStride; }
  int64_t right_stride() const { return right_stride_; }

  /// Prefetches the tile below, which the next call writes.
  __attribute__((always_inline)) static void prefetch_result(const Block& b, int64_t rows,
                                                             int64_t offset) {
    __builtin_prefetch(b.result.row(rows) + offset, 1, 2);
  }

  __attribute__((always_inline)) void prefetch_weight() {
    for (int64_t i = 0; i < lines_per_step_ && runs_ > 0; ++i) {
      __builtin_prefetch(run_ + offset_, 0, 2);
      offset_ += kCacheLineFloats;
      if (offset_ < length_) continue;
      offset_ = 0;
      run_ += stride_;
      --runs_;
    }
  }

 private:
  int64_t right_stride_;
  const float* run_ = nullptr;
  int64_t offset_ = 0, length_ = 0, stride_ = 0, runs_ = 0, lines_per_step_ = 0;
};

/// A thread's copies of the operands. Only the pages that it touches become resident.
struct alignas(64) Scratch {
  std::array<float, kMaxRows * kLeftStride> left;
  std::array<float, kBlockFloats> right;

  static Scratch& of_this_thread() {
    thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
    return *scratch;
  }
};

/// Copies a block of a strided weight into `panels`.
TUGLINE_SIMD inline void pack_block(Matrix block, int64_t depth, int64_t columns, float* panels) {
  const int64_t whole = columns / kPanelWidth * kPanelWidth;
  if (block.column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      const float* row = block.row(k);
      for (int64_t column = 0; column < whole; column += kPanelWidth) {
        float* target = panels + column * depth + k * kPanelWidth;
        store(target, load(row + column));
        store(target + kSimdWidth, load(row + column + kSimdWidth));
      }
    }
  } else {
    for (int64_t column = 0; column < whole; column += kPanelWidth)
      copy_block(block.from(0, column), depth, kPanelWidth, panels + column * depth, kPanelWidth);
  }
  if (whole < columns) {
    // Stale numbers in the padding might be denormal, and slow.
    std::fill_n(panels + whole * depth, depth * kPanelWidth, 0.F);
    copy_block(block.from(0, whole), depth, columns - whole, panels + whole * depth, kPanelWidth);
  }
}

/// Goes through the weight in blocks of these sizes. It reads them `in_place`, or else packs each.
inline void multiply_by_blocks(const Matmul& m, const Matrix& weight, int64_t max_depth,
                               int64_t width, bool in_place) {
  Scratch& scratch = Scratch::of_this_thread();
  for (int64_t done = 0; done < m.depth; done += max_depth) {
    const int64_t depth = std::min(max_depth, m.depth - done);
    copy_block(m.left.from(0, done), m.rows, depth, scratch.left.data(), kLeftStride);
    for (int64_t column = 0; column < m.columns; column += width) {
      const Matrix source = weight.from(done, column);
      Block b = block_at(m, m.epilogue.bias, done, column);
      b.left = scratch.left.data();
      b.right = in_place ? source.data : scratch.right.data();
      b.panel_stride = in_place ? kPanelWidth : depth * kPanelWidth;
      b.depth = depth;
      b.columns = std::min(width, m.columns - column);
      if (!in_place) pack_block(source, depth, b.columns, scratch.right.data());
      const bool wraps = column + width >= m.columns;
      const int64_t next_row = wraps ? done + depth : done;
      const int64_t next_column = wraps ? 0 : column + width;
      const int64_t steps = ceil_div(m.rows, kTileRows) * ceil_div(b.columns, kPanelWidth) *
                            std::max<int64_t>(depth / kDepthPerPrefetch, 1);
      multiply_block(
          b, m.rows,
          StridedReader(in_place ? weight.row_stride : kPanelWidth,
                        weight.from(next_row, next_column), std::min(depth, m.depth - next_row),
                        std::min(width, m.columns - next_column), steps));
    }
  }
}

inline void multiply_by_packing(const Matmul& m, const Matrix& weight) {
  const int64_t depth = std::min(m.depth, even_part(m.depth, kMaxDepth, kDepthPerPrefetch));
  // Few rows finish a block quickly, and then wait less for a smaller one.
  int64_t width = m.rows <= 2 * kFewRows ? kNarrowColumns / 2 : kNarrowColumns;
  if (m.rows > kCachedRows || 2 * m.depth <= kMaxDepth)
    width = even_part(m.columns, kBlockFloats / depth / kPanelWidth * kPanelWidth, kPanelWidth);
  multiply_by_blocks(m, weight, depth, width, false);
}

/// Adds the bias to the first depth block's sums.
inline void multiply(const Matmul& m, const Matrix& weight) {
  if (m.rows <= kFewRows && weight.column_stride == 1 && m.columns % kPanelWidth == 0) {
    const int64_t width = even_part(m.columns, kWidthInPlace, kPanelWidth);
    multiply_by_blocks(m, weight, kDepthInPlace, width, true);
  } else if (m.rows <= kFewRows && suits_dots(m, weight)) {
    matmul_by_dots(m, weight);
  } else if (m.rows <= kMaxRows && m.columns <= kMaxColumns) {
    multiply_by_packing(m, weight);
  } else {
    const int64_t height = even_part(m.rows, kMaxRows, kTileRows);
    const int64_t width = even_part(m.columns, kMaxColumns, kNarrowColumns);
    for (int64_t row = 0; row < m.rows; row += height) {
      for (int64_t column = 0; column < m.columns; column += width)
        multiply_by_packing(m.part(row, height, column, width), weight.from(0, column));
    }
  }
  Epilogue rest = m.epilogue;
  rest.bias = nullptr;
  apply_epilogue(rest, m.result, m.rows, m.columns);
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
