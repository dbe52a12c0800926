#pragma once

#include <algorithm>
#include <utility>

#include "runtime/kernels/cpu/epilogue.h"
#include "runtime/kernels/cpu/micro_kernels.h"

/// Cache blocking for a float32 weight that is packed into panels. Both operands are read in place,
/// and the caller passes few enough rows to stay in the L2 cache.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

/// Prefetches the next block into the L2 cache: an eighth of it during each row of tiles.
struct PackedReader {
  using Number = float;

  int64_t row_stride;
  const float* next;

  int64_t left_stride() const { return row_stride; }
  static int64_t right_stride() { return kPanelWidth; }

  __attribute__((always_inline)) static void prefetch_result(const Block& b, int64_t /*rows*/,
                                                             int64_t offset) {
    __builtin_prefetch(b.result.data + offset, 1);
    if (b.addend != nullptr) __builtin_prefetch(b.addend + offset);
  }

  __attribute__((always_inline)) void prefetch_weight() {
    constexpr int64_t kFloats = kDepthPerPrefetch * kPanelWidth / 8;
    for (int64_t i = 0; i < kFloats; i += kCacheLineFloats) __builtin_prefetch(next + i, 0, 2);
    next += kFloats;
  }
};

/// Adds the bias after the last depth block.
inline void multiply(const Matmul& m, const Panels& weight) {
  if (m.rows == 1) {
    multiply_one_row(m, weight);
    return apply_epilogue(m.epilogue, m.result, 1, m.columns);
  }
  // A block is one panel, or as many shallow ones as fill half of the L1 cache.
  constexpr int64_t kL1Floats = 4096;
  const int64_t panels = std::max<int64_t>(kL1Floats / kPanelWidth / m.depth, 1);
  // The epilogue runs on about this many columns at a time, while they are in the L2 cache.
  constexpr int64_t kEpilogueColumns = 96;
  int64_t finished = 0;
  for (int64_t done = 0; done < m.depth; done += kPackedBlockDepth) {
    const float* right = weight.data + done * kPanelWidth;
    for (int64_t column = 0; column < m.columns; column += panels * kPanelWidth) {
      Block b = block_at(m, nullptr, done, column);
      b.left = m.left.data + done;
      b.right = std::exchange(right, right + panels * weight.panel_stride);
      b.panel_stride = weight.panel_stride;
      b.depth = std::min(kPackedBlockDepth, m.depth - done);
      b.columns = std::min(panels * kPanelWidth, m.columns - column);
      b.addend = offset_by(m.epilogue.addend, column);
      multiply_block(b, m.rows, PackedReader{m.left.row_stride, right});
      const int64_t end = column + b.columns;
      if (done + b.depth < m.depth || end < std::min(finished + kEpilogueColumns, m.columns))
        continue;
      const Matmul part = m.part(0, m.rows, finished, end - finished);
      apply_epilogue(part.epilogue, part.result, part.rows, part.columns);
      finished = end;
    }
  }
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
