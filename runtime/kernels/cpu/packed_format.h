#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "runtime/kernels/cpu/float_encoding.h"
#include "runtime/kernels/cpu/int4_encoding.h"
#include "runtime/kernels/cpu/int8_encoding.h"
#include "runtime/kernels/cpu/strided_format.h"

/// The matmul for a weight that is packed into panels, in any encoding.
///
/// Few rows decode the weight in registers, and many decode a block at a time into the L1 cache.
/// Both sum each block of the depth in order, from zero, add the blocks in order, and then apply
/// the epilogue. The blocks depend only on the depth, so a row gets the same bits in any batch.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

/// A decoded block fills half of the L1 cache.
inline constexpr int64_t kDecodedFloats = 4096;
inline constexpr int64_t kCacheLineBytes = 64;

inline int64_t packed_block_depth(int64_t depth) {
  return even_part(depth, std::min(kMaxDepth, kDecodedFloats / kPanelWidth), kGroupDepth);
}

template <class Visit>
void visit_decoder(Encoding encoding, const Visit& visit) {
  switch (encoding) {
    case Encoding::kFloat32:
      return visit(FloatDecoder<float>{});
    case Encoding::kBfloat16:
      return visit(FloatDecoder<Bfloat16>{});
    case Encoding::kFloat16:
      return visit(FloatDecoder<Float16>{});
    case Encoding::kInt8:
      return visit(Int8Decoder{});
    case Encoding::kInt4:
      return visit(Int4Decoder{});
  }
}

/// The sums of a few rows with several panels, which are read side by side.
template <class Decoder, int64_t kRows, int64_t kPanels>
struct PanelSums {
  std::array<const std::byte*, kPanels> panels;
  std::array<Tile<kRows>, kPanels> sums;
  std::array<Decoder, kPanels> decoders;

  TUGLINE_SIMD_INLINE void prefetch(int64_t offset) const {
    constexpr int64_t kBytesAhead = 1024;
#pragma GCC unroll 4
    for (int64_t i = 0; i < kPanels; ++i) __builtin_prefetch(panels[i] + offset + kBytesAhead);
  }

  TUGLINE_SIMD_INLINE void add_row(const float* left, int64_t left_stride, int64_t offset) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kPanels; ++i) {
      const Tile<1> weights = decoders[i].decode(panels[i] + offset);
#pragma GCC unroll 4
      for (int64_t row = 0; row < kRows; ++row) {
        sums[i][2 * row] += left[row * left_stride] * weights[0];
        sums[i][2 * row + 1] += left[row * left_stride] * weights[1];
      }
    }
  }

  /// Adds the group that starts at `offset` in each panel, and returns where it ends.
  TUGLINE_SIMD_INLINE int64_t add_group(const float* left, int64_t left_stride, int64_t offset,
                                        int64_t depth) {
    constexpr int64_t kLineRows = std::max<int64_t>(kCacheLineBytes / Decoder::kRowBytes, 1);
    if (Decoder::kScaleBytes > 0) prefetch(offset);
#pragma GCC unroll 4
    for (int64_t i = 0; i < kPanels; ++i) decoders[i] = Decoder::of_group(panels[i] + offset);
    offset += Decoder::kScaleBytes;
    for (; depth >= kLineRows; depth -= kLineRows) {
      for (int64_t line = 0; line < Decoder::kRowBytes; line += kCacheLineBytes)
        prefetch(offset + line);
#pragma GCC unroll 2
      for (int64_t k = 0; k < kLineRows; ++k, offset += Decoder::kRowBytes)
        add_row(left++, left_stride, offset);
    }
    for (; depth > 0; --depth, offset += Decoder::kRowBytes) add_row(left++, left_stride, offset);
    return offset;
  }
};

/// This is bound by memory, which is fastest with a few long streams. So the panels are divided
/// into `kPanels` runs, and each round takes the next panel of every run.
template <class Decoder, int64_t kRows, int64_t kPanels>
TUGLINE_SIMD void multiply_in_registers(const Matmul& m, const Panels& weight) {
  const int64_t count = ceil_div(m.columns, kPanelWidth);
  const int64_t rounds = ceil_div(count, kPanels);
  const int64_t block_depth = packed_block_depth(m.depth);
  const int64_t group_depth = Decoder::kScaleBytes > 0 ? weight.group_depth : block_depth;
  const int64_t panel_bytes = weight.panel_bytes();
  for (int64_t round = 0; round < rounds; ++round) {
    PanelSums<Decoder, kRows, kPanels> tiles;  // NOLINT(*-member-init)
#pragma GCC unroll 4
    for (int64_t i = 0; i < kPanels; ++i)
      tiles.panels[i] = weight.data + std::min(i * rounds + round, count - 1) * panel_bytes;
    int64_t offset = 0;
    for (int64_t done = 0; done < m.depth; done += block_depth) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < kPanels * 2 * kRows; ++i)
        tiles.sums[i % kPanels][i / kPanels] = Floats{};
      const int64_t end = std::min(done + block_depth, m.depth);
      for (int64_t k = done; k < end; k += group_depth) {
        offset = tiles.add_group(m.left.data + k, m.left.row_stride, offset,
                                 std::min(group_depth, end - k));
      }
      Block b = block_at(m, nullptr, done, 0);
      b.columns = m.columns;
#pragma GCC unroll 4
      for (int64_t i = 0; i < kPanels; ++i) {
        if (const int64_t panel = i * rounds + round; panel < count)
          store_tile<kRows>(b, tiles.sums[i], panel * kPanelWidth);
      }
    }
  }
  apply_epilogue(m.epilogue, m.result, m.rows, m.columns);
}

/// Decodes the first `depth` rows of a panel.
template <class Decoder>
TUGLINE_SIMD void decode_rows(const Panels& panel, int64_t depth, float* target) {
  const std::byte* source = panel.data;
  const int64_t group_depth = panel.group_depth;
  for (; depth > 0; depth -= group_depth) {
    const auto decoder = Decoder::of_group(source);
    source += Decoder::kScaleBytes;
#pragma GCC unroll 4
    for (int64_t k = std::min(depth, group_depth); k > 0; --k) {
      const Tile<1> weights = decoder.decode(source);
      store(target, weights[0]);
      store(target + kSimdWidth, weights[1]);
      source += Decoder::kRowBytes;
      target += kPanelWidth;
    }
  }
}

/// Each block is one panel, or several shallow ones. The next is prefetched meanwhile.
template <class Decoder>
void multiply_decoded_blocks(const Matmul& m, const Panels& weight) {
  constexpr bool kInPlace = std::is_same_v<Decoder, FloatDecoder<float>>;
  Scratch& scratch = Scratch::of_this_thread();
  const int64_t block_depth = packed_block_depth(m.depth);
  const int64_t panels = std::max<int64_t>(kDecodedFloats / kPanelWidth / m.depth, 1);
  const int64_t width = panels * kPanelWidth;
  const int64_t panel_bytes = weight.panel_bytes();
  for (int64_t done = 0; done < m.depth; done += block_depth) {
    const int64_t depth = std::min(block_depth, m.depth - done);
    copy_block(m.left.from(0, done), m.rows, depth, scratch.left.data(), kLeftStride);
    const int64_t bytes = weight.bytes_of(depth);
    const int64_t steps =
        ceil_div(m.rows, kTileRows) * panels * std::max<int64_t>(depth / kDepthPerPrefetch, 1);
    const Panels first = weight.from(done, 0);
    Panels panel = first;
    for (int64_t column = 0; column < m.columns; column += width) {
      Block b = block_at(m, nullptr, done, column);
      b.left = scratch.left.data();
      b.right = kInPlace ? static_cast<const void*>(panel.data) : scratch.right.data();
      b.panel_stride = (kInPlace ? m.depth : depth) * kPanelWidth;
      b.depth = depth;
      b.columns = std::min(width, m.columns - column);
      for (int64_t i = 0; i < b.columns; i += kPanelWidth, panel.data += panel_bytes) {
        if (!kInPlace) decode_rows<Decoder>(panel, depth, scratch.right.data() + i * depth);
      }
      const bool wraps = column + width >= m.columns;
      const MatrixOf<const std::byte> next{wraps ? first.data + bytes : panel.data, panel_bytes, 1};
      const int64_t runs = wraps && done + depth == m.depth ? 0 : panels;
      multiply_block(b, m.rows, StridedReader<float>(kPanelWidth, next, runs, bytes, steps));
    }
  }
  apply_epilogue(m.epilogue, m.result, m.rows, m.columns);
}

inline void multiply(const Matmul& m, const Panels& weight) {
  visit_decoder(weight.encoding, [&]<class Decoder>(const Decoder&) {
    // A decoder's scales take registers too.
    constexpr int64_t kFewer = std::is_same_v<Decoder, Int4Decoder> ? 1 : 0;
    if (m.rows == 1) return multiply_in_registers<Decoder, 1, 3 - kFewer>(m, weight);
    if (m.rows == 2) return multiply_in_registers<Decoder, 2, 2 - kFewer>(m, weight);
    if (m.rows == 3) return multiply_in_registers<Decoder, 3, 1>(m, weight);
    if (m.rows == 4) return multiply_in_registers<Decoder, 4, 1>(m, weight);
    const int64_t height = even_part(m.rows, kMaxRows, kTileRows);
    for (int64_t row = 0; row < m.rows; row += height)
      multiply_decoded_blocks<Decoder>(m.part(row, height, 0, m.columns), weight);
  });
}

inline void read_column(const Panels& weight, int64_t column, float* target) {
  visit_decoder(weight.encoding, [&]<class Decoder>(const Decoder&) {
    std::array<float, kGroupDepth * kPanelWidth> rows;  // NOLINT(*-member-init)
    for (int64_t done = 0; done < weight.depth; done += kGroupDepth) {
      const int64_t depth = std::min(kGroupDepth, weight.depth - done);
      decode_rows<Decoder>(weight.from(done, column), depth, rows.data());
      for (int64_t k = 0; k < depth; ++k) *target++ = rows[k * kPanelWidth + column % kPanelWidth];
    }
  });
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
