#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "runtime/kernels/cpu/copy_block.h"
#include "runtime/kernels/cpu/epilogue.h"
#include "runtime/kernels/cpu/matmul_dots.h"
#include "runtime/kernels/cpu/micro_kernels.h"

/// Cache blocking for a strided weight. In a micro-batch a weight is used too few times to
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
/// This many columns of a 16-bit result are summed in float32 at a time.
inline constexpr int64_t kMaxUnroundedColumns = 1024;
inline constexpr int64_t kDepthInPlace = 64;
inline constexpr int64_t kWidthInPlace = 256;

/// Reads the left operand's copy. It prefetches the weight's next block into the L2 cache, a few
/// cache lines in each of `steps` calls.
template <class PanelNumber>
class StridedReader {
 public:
  using Number = PanelNumber;

  template <class Stored>
  StridedReader(int64_t right_stride, MatrixOf<const Stored> next, int64_t rows, int64_t columns,
                int64_t steps)
      : right_stride_(right_stride) {
    if (next.column_stride != 1) {
      next = next.transposed();
      std::swap(rows, columns);
    }
    if (next.column_stride != 1 || rows <= 0 || columns <= 0) return;
    constexpr int64_t kBytes = sizeof(Stored);
    run_ = reinterpret_cast<const char*>(next.data);
    stride_ = next.row_stride * kBytes;
    runs_ = rows;
    // A run that starts inside a cache line touches one more.
    length_ = columns * kBytes + (stride_ % kLineBytes == 0 ? 0 : kLineBytes - kBytes);
    lines_per_step_ = ceil_div(rows * ceil_div(length_, kLineBytes), steps);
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
      offset_ += kLineBytes;
      if (offset_ < length_) continue;
      offset_ = 0;
      run_ += stride_;
      --runs_;
    }
  }

 private:
  static constexpr int64_t kLineBytes = kCacheLineFloats * sizeof(float);

  int64_t right_stride_;
  const char* run_ = nullptr;
  int64_t offset_ = 0, length_ = 0, stride_ = 0, runs_ = 0, lines_per_step_ = 0;
};

/// A thread's copies of the operands. Only the pages that it touches become resident.
struct alignas(64) Scratch {
  std::array<float, kMaxRows * kLeftStride> left;
  std::array<float, kBlockFloats> right;
  std::array<float, kMaxRows*(kMaxUnroundedColumns + kCacheLineFloats)> sums;

  static Scratch& of_this_thread() {
    thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
    return *scratch;
  }
};

/// Copies a block of a strided weight into `panels`.
template <class Number>
TUGLINE_SIMD void pack_block(MatrixOf<const Number> block, int64_t depth, int64_t columns,
                             float* panels) {
  const int64_t whole = columns / kPanelWidth * kPanelWidth;
  if (block.column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      const Number* row = block.row(k);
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

/// Goes through the weight in blocks of these sizes. It reads them in place, or else packs each.
template <bool kInPlace, class Number>
void multiply_by_blocks(const Matmul& m, MatrixOf<const Number> left, MatrixOf<const Number> weight,
                        int64_t max_depth, int64_t width) {
  using Reader = StridedReader<std::conditional_t<kInPlace, Number, float>>;
  Scratch& scratch = Scratch::of_this_thread();
  for (int64_t done = 0; done < m.depth; done += max_depth) {
    const int64_t depth = std::min(max_depth, m.depth - done);
    copy_block(left.from(0, done), m.rows, depth, scratch.left.data(), kLeftStride);
    for (int64_t column = 0; column < m.columns; column += width) {
      const auto source = weight.from(done, column);
      Block b = block_at(m, m.epilogue.bias, done, column);
      b.left = scratch.left.data();
      b.right = kInPlace ? static_cast<const void*>(source.data) : scratch.right.data();
      b.panel_stride = kInPlace ? kPanelWidth : depth * kPanelWidth;
      b.depth = depth;
      b.columns = std::min(width, m.columns - column);
      if (!kInPlace) pack_block(source, depth, b.columns, scratch.right.data());
      const bool wraps = column + width >= m.columns;
      const int64_t next_row = wraps ? done + depth : done;
      const int64_t next_column = wraps ? 0 : column + width;
      const int64_t steps = ceil_div(m.rows, kTileRows) * ceil_div(b.columns, kPanelWidth) *
                            std::max<int64_t>(depth / kDepthPerPrefetch, 1);
      multiply_block(b, m.rows,
                     Reader(kInPlace ? weight.row_stride : kPanelWidth,
                            weight.from(next_row, next_column), std::min(depth, m.depth - next_row),
                            std::min(width, m.columns - next_column), steps));
    }
  }
}

template <class Number>
void multiply_by_packing(const Matmul& m, MatrixOf<const Number> left,
                         MatrixOf<const Number> weight) {
  const int64_t depth = std::min(m.depth, even_part(m.depth, kMaxDepth, kDepthPerPrefetch));
  // Few rows finish a block quickly, and then wait less for a smaller one.
  int64_t width = m.rows <= 2 * kFewRows ? kNarrowColumns / 2 : kNarrowColumns;
  if (m.rows > kCachedRows || 2 * m.depth <= kMaxDepth)
    width = even_part(m.columns, kBlockFloats / depth / kPanelWidth * kPanelWidth, kPanelWidth);
  multiply_by_blocks<false>(m, left, weight, depth, width);
}

/// Multiplies these factors in place of the matmul's own. It adds the bias to the first depth
/// block's sums.
template <class Number>
void multiply_strided(const Matmul& m, MatrixOf<const Number> left, MatrixOf<const Number> weight) {
  if (m.rows <= kFewRows && weight.column_stride == 1 && m.columns % kPanelWidth == 0) {
    const int64_t width = even_part(m.columns, kWidthInPlace, kPanelWidth);
    multiply_by_blocks<true>(m, left, weight, kDepthInPlace, width);
  } else if (m.rows <= kFewRows && suits_dots(m, left, weight)) {
    matmul_by_dots(m, left, weight);
  } else if (m.rows <= kMaxRows && m.columns <= kMaxColumns) {
    multiply_by_packing(m, left, weight);
  } else {
    const int64_t height = even_part(m.rows, kMaxRows, kTileRows);
    const int64_t width = even_part(m.columns, kMaxColumns, kNarrowColumns);
    for (int64_t row = 0; row < m.rows; row += height) {
      for (int64_t column = 0; column < m.columns; column += width)
        multiply_by_packing(m.part(row, height, column, width), left.from(row, 0),
                            weight.from(0, column));
    }
  }
  Epilogue rest = m.epilogue;
  rest.bias = nullptr;
  apply_epilogue(rest, m.result, m.rows, m.columns);
}

inline void multiply(const Matmul& m, const Matrix& weight) { multiply_strided(m, m.left, weight); }

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
