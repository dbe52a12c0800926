#pragma once

#include <cmath>
#include <vector>

#include "runtime/kernels/cpu/multiply.h"
#include "runtime/kernels/cpu/rows.h"

/// Attention for sequences so short that the scores of a block of queries stay in the cache.
namespace tugline::vector::TUGLINE_LANES_NAME {

/// Some queries of a head, with their scores for all the keys that any of them may see.
struct QueryBlock {
  static constexpr int64_t kMostQueries = 64;
  static constexpr int64_t kMostCausalQueries = 32;

  QueryBlock(const Head& head, int64_t first)
      : first(first),
        queries(std::min(head.queries - first, head.is_causal ? kMostCausalQueries : kMostQueries)),
        keys(head.is_causal ? std::min(head.keys, first + queries) : head.keys),
        pitch(divide_up(keys, kLineFloats) * kLineFloats) {
    thread_local std::vector<float> memory;
    memory.resize(std::max<size_t>(memory.size(), 2 * queries * pitch));
    scores = {memory.data(), pitch, 1};
    slopes = scores.from(queries, 0);
  }

  int64_t first, queries, keys, pitch;
  Result scores{};
  /// As much room again, for the scores' gradients.
  Result slopes{};
};

inline Matrix as_factor(Result matrix) { return {matrix.data, matrix.row_stride, 1}; }

/// Scaled and masked. What a query may not see has the lowest score.
TUGLINE_ON_LANES inline void score(const Head& head, const QueryBlock& block) {
  multiply({block.queries, head.width, block.keys, head.query.from(block.first, 0),
            head.key.transposed(), block.scores});
  for (int64_t i = 0; i < block.queries; ++i) {
    float* row = block.scores.row(i);
    const float* mask = head.mask.data != nullptr ? head.mask.row(block.first + i) : nullptr;
    const int64_t seen = head.is_causal ? std::min(block.keys, block.first + i + 1) : block.keys;
    int64_t key = 0;
    for (; key + kLanes <= seen; key += kLanes)
      store(row + key, load(row + key) * head.scale + (mask ? load(mask + key) : Floats{}));
    for (; key < seen; ++key) row[key] = row[key] * head.scale + (mask ? mask[key] : 0);
    std::fill(row + seen, row + block.pitch, kLowest);
  }
}

TUGLINE_ON_LANES inline void attend(const Head& head) {
  for (int64_t first = 0; first < head.queries;) {
    const QueryBlock block(head, first);
    score(head, block);
    for (int64_t i = 0; i < block.queries; ++i) {
      float* row = block.scores.row(i);
      const float most = maximum(row, block.pitch);
      // A query that may see nothing gets zeros, as in libtorch.
      const float shift = most == kLowest ? 0 : most;
      const float total = exponentiate(row, block.pitch, shift, 1, row);
      const float sum = total == 0 ? 1 : total;
      const float share = 1 / sum;
      for (int64_t key = 0; key < block.pitch; key += kLanes)
        store(row + key, load(row + key) * share);
      *head.log_sums.row(first + i) = shift + std::log(sum);
    }
    multiply({block.queries, block.keys, head.width, as_factor(block.scores), head.value,
              head.output.from(first, 0)});
    first += block.queries;
  }
}

TUGLINE_ON_LANES inline float dot(const float* a, const float* b, int64_t count) {
  Floats sums{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sums += load(a + i) * load(b + i);
  float sum = sum_of(sums);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

TUGLINE_ON_LANES inline void attend_backward(const Head& head, const HeadGradients& of) {
  for (int64_t key = 0; key < head.keys; ++key) {
    std::fill_n(of.key.row(key), head.width, 0.F);
    std::fill_n(of.value.row(key), head.width, 0.F);
  }
  for (int64_t first = 0; first < head.queries;) {
    const QueryBlock block(head, first);
    const Matrix of_output = of.output.from(first, 0);
    score(head, block);
    multiply(
        {block.queries, head.width, block.keys, of_output, head.value.transposed(), block.slopes});
    for (int64_t i = 0; i < block.queries; ++i) {
      float* shares = block.scores.row(i);
      float* slopes = block.slopes.row(i);
      exponentiate(shares, block.pitch, *head.log_sums.row(first + i), 1, shares);
      const float mean = dot(of_output.row(i), head.output.row(first + i), head.width);
      for (int64_t key = 0; key < block.pitch; key += kLanes)
        store(slopes + key, load(shares + key) * (load(slopes + key) - mean) * head.scale);
    }
    const Matrix slopes = as_factor(block.slopes);
    multiply({block.keys, block.queries, head.width, as_factor(block.scores).transposed(),
              of_output, of.value, true});
    multiply({block.keys, block.queries, head.width, slopes.transposed(), head.query.from(first, 0),
              of.key, true});
    multiply({block.queries, block.keys, head.width, slopes, head.key, of.query.from(first, 0)});
    first += block.queries;
  }
}

}  // namespace tugline::vector::TUGLINE_LANES_NAME
