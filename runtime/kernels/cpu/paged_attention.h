#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/kernels/cpu/rows.h"

/// Causal attention over a paged KV cache. Each query's sums run over its own keys in order,
/// whatever tile it is in, so its bits do not depend on the other queries.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

inline constexpr int64_t kBlockVectors = kKvBlockTokens / kSimdWidth;

/// For each row, as many sums as a block has tokens.
template <int64_t kRows>
using BlockSums = std::array<Floats, kRows * kBlockVectors>;

/// Adds `left @ right`, whose right factor is [depth, kKvBlockTokens]. It also prefetches as many
/// floats from `next` as it reads from `right`, since no hardware prefetcher follows a block table.
template <int64_t kRows>
TUGLINE_SIMD_INLINE void add_block_product(BlockSums<kRows>& sums, Matrix left, const float* right,
                                           int64_t depth, const float* next) {
  for (int64_t k = 0; k < depth; ++k) {
    __builtin_prefetch(next + k * kKvBlockTokens, 0, 2);
#pragma GCC unroll 4
    for (int64_t j = 0; j < kBlockVectors; ++j) {
      const Floats factor = load_once(right + k * kKvBlockTokens + j * kSimdWidth);
#pragma GCC unroll 6
      for (int64_t i = 0; i < kRows; ++i) sums[i * kBlockVectors + j] += left.row(i)[k] * factor;
    }
  }
}

template <int64_t kRows>
TUGLINE_SIMD_INLINE BlockSums<kRows> zero_sums() {
  BlockSums<kRows> sums;
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kBlockVectors; ++i) sums[i] = Floats{};
  return sums;
}

/// Turns a row's scores into weights that sum to 1, less the sink's share.
TUGLINE_SIMD inline void softmax_of_scores(float* scores, int64_t count, float softcap,
                                           float sink) {
  for (int64_t i = 0; softcap > 0 && i < count; i += kSimdWidth) {
    const int64_t lanes = std::min(kSimdWidth, count - i);
    store(scores + i, tanh(load(scores + i, lanes) / softcap) * softcap, lanes);
  }
  const float largest = std::max(maximum(scores, count), sink);
  const float total =
      exponentiate(scores, count, largest, 1, scores) + exp_or_zero(Floats{} + sink - largest)[0];
  const float factor = 1 / total;
  for (int64_t i = 0; i < count; i += kSimdWidth) store(scores + i, load(scores + i) * factor);
}

template <int64_t kRows>
TUGLINE_SIMD void attend_rows(const PagedTile& t) {
  constexpr int64_t kSquare = kKvBlockTokens * kKvBlockTokens;
  const int64_t begin = t.rows[0].first_key / kKvBlockTokens * kKvBlockTokens;
  const int64_t end = t.rows[kRows - 1].last_key + 1;
  const int64_t last_block = (end - 1) / kKvBlockTokens;
  auto head_in = [&](int64_t block) {
    return t.cache + t.blocks[std::min(block, last_block)] * t.block_stride;
  };
  const MutableMatrix scores = t.scores;

  for (int64_t key = begin; key < end; key += kKvBlockTokens) {
    BlockSums<kRows> sums = zero_sums<kRows>();
    const int64_t block = key / kKvBlockTokens;
    add_block_product<kRows>(sums, t.queries, head_in(block), t.queries.row_stride,
                             head_in(block + 1));
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kBlockVectors; ++i) {
      store(scores.row(i / kBlockVectors) + key - begin + i % kBlockVectors * kSimdWidth,
            sums[i] * t.scale);
    }
  }
  for (int64_t i = 0; i < kRows; ++i) {
    const PagedQuery& row = t.rows[i];
    float* own = scores.row(i) + row.first_key - begin;
    const int64_t count = row.last_key + 1 - row.first_key;
    softmax_of_scores(own, count, t.softcap, row.sink);
    std::fill(scores.row(i), own, 0.F);
    std::fill(own + count, scores.row(i) + end - begin, 0.F);
  }
  for (int64_t column = 0; column < t.value_width; column += kKvBlockTokens) {
    BlockSums<kRows> sums = zero_sums<kRows>();
    const int64_t offset = (t.queries.row_stride + column) * kKvBlockTokens;
    // The first columns fetch the next block's, and all others the columns that follow them.
    const bool has_more = column + kKvBlockTokens < t.value_width;
    for (int64_t key = begin; key < end; key += kKvBlockTokens) {
      const int64_t block = key / kKvBlockTokens;
      const float* values = head_in(block) + offset;
      if (column == 0) {
        for (int64_t i = 0; i < kSquare; i += kKvBlockTokens)
          __builtin_prefetch(head_in(block + 2) + offset + i, 0, 2);
      }
      add_block_product<kRows>(sums, {scores.data + key - begin, scores.row_stride, 1}, values,
                               std::min(kKvBlockTokens, end - key),
                               has_more ? values + kSquare : values);
    }
    std::array<float, kRows * kKvBlockTokens> tile;  // NOLINT(*-member-init)
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kBlockVectors; ++i) store(&tile[i * kSimdWidth], sums[i]);
    for (int64_t i = 0; i < kRows; ++i) {
      const float* done = &tile[i * kKvBlockTokens];
      has_more ? std::copy_n(done, kKvBlockTokens, t.rows[i].output + column)
               : std::copy_n(done, t.value_width - column, t.rows[i].output + column);
    }
  }
}

template <size_t... kIndex>
constexpr auto paged_kernels(std::index_sequence<kIndex...> /*rows less one*/) {
  return std::array{&attend_rows<kIndex + 1>...};
}

inline void attend_paged(const PagedTile& tile) {
  static constexpr auto kByRows = paged_kernels(std::make_index_sequence<kPagedTileRows>());
  kByRows.at(tile.rows.size() - 1)(tile);
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
