#pragma once

#include <cmath>
#include <vector>

#include "runtime/kernels/cpu/matmul.h"
#include "runtime/kernels/cpu/rows.h"

/// Attention for sequences so short that the scores of a block of queries stay in the cache.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

/// Some queries of a head, with their scores for all the keys that any of them attends to.
struct QueryBlock {
  static constexpr int64_t kMaxQueries = 64;
  static constexpr int64_t kMaxCausalQueries = 32;

  QueryBlock(const Head& head, int64_t first)
      : first(first),
        queries(std::min(head.queries - first, head.is_causal ? kMaxCausalQueries : kMaxQueries)),
        keys(head.is_causal ? std::min(head.keys, first + queries) : head.keys),
        stride(ceil_div(keys, kCacheLineFloats) * kCacheLineFloats) {
    thread_local std::vector<float> memory;
    memory.resize(std::max<size_t>(memory.size(), 2 * queries * stride));
    scores = {memory.data(), stride, 1};
    score_grads = scores.from(queries, 0);
  }

  int64_t first, queries, keys, stride;
  MutableMatrix scores{};
  MutableMatrix score_grads{};
};

inline Matrix as_operand(MutableMatrix matrix) { return {matrix.data, matrix.row_stride, 1}; }

/// Computes the scaled and masked scores. Hidden keys and the padding get minus infinity.
TUGLINE_SIMD inline void score(const Head& head, const QueryBlock& block) {
  matmul({block.queries, head.width, block.keys, head.query.from(block.first, 0),
          head.key.transposed(), block.scores});
  for (int64_t i = 0; i < block.queries; ++i) {
    float* row = block.scores.row(i);
    const float* mask = head.mask.data != nullptr ? head.mask.row(block.first + i) : nullptr;
    const int64_t seen = head.is_causal ? std::min(block.keys, block.first + i + 1) : block.keys;
    int64_t key = 0;
    for (; key + kSimdWidth <= seen; key += kSimdWidth)
      store(row + key, load(row + key) * head.scale + (mask ? load(mask + key) : Floats{}));
    for (; key < seen; ++key) row[key] = row[key] * head.scale + (mask ? mask[key] : 0);
    std::fill(row + seen, row + block.stride, kMinusInfinity);
  }
}

TUGLINE_SIMD inline void attend(const Head& head) {
  for (int64_t first = 0; first < head.queries;) {
    const QueryBlock block(head, first);
    score(head, block);
    for (int64_t i = 0; i < block.queries; ++i) {
      float* row = block.scores.row(i);
      const float largest = maximum(row, block.stride);
      // A fully masked query gets zeros, as in libtorch.
      const float shift = largest == kMinusInfinity ? 0 : largest;
      const float total = exponentiate(row, block.stride, shift, 1, row);
      const float sum = total == 0 ? 1 : total;
      const float inverse = 1 / sum;
      for (int64_t key = 0; key < block.stride; key += kSimdWidth)
        store(row + key, load(row + key) * inverse);
      *head.logsumexp.row(first + i) = shift + std::log(sum);
    }
    matmul({block.queries, block.keys, head.width, as_operand(block.scores), head.value,
            head.output.from(first, 0)});
    first += block.queries;
  }
}

TUGLINE_SIMD inline float dot(const float* a, const float* b, int64_t count) {
  Floats sums{};
  int64_t i = 0;
  for (; i + kSimdWidth <= count; i += kSimdWidth) sums += load(a + i) * load(b + i);
  float sum = sum_of(sums);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

TUGLINE_SIMD inline void attend_backward(const Head& head, const HeadGradients& grads) {
  for (int64_t key = 0; key < head.keys; ++key) {
    std::fill_n(grads.key.row(key), head.width, 0.F);
    std::fill_n(grads.value.row(key), head.width, 0.F);
  }
  for (int64_t first = 0; first < head.queries;) {
    const QueryBlock block(head, first);
    const Matrix output_grad = grads.output.from(first, 0);
    score(head, block);
    matmul({block.queries, head.width, block.keys, output_grad, head.value.transposed(),
            block.score_grads});
    for (int64_t i = 0; i < block.queries; ++i) {
      float* weights = block.scores.row(i);
      float* score_grads = block.score_grads.row(i);
      exponentiate(weights, block.stride, *head.logsumexp.row(first + i), 1, weights);
      const float mean = dot(output_grad.row(i), head.output.row(first + i), head.width);
      for (int64_t key = 0; key < block.stride; key += kSimdWidth)
        store(score_grads + key,
              load(weights + key) * (load(score_grads + key) - mean) * head.scale);
    }
    const Matrix score_grads = as_operand(block.score_grads);
    matmul({block.keys,
            block.queries,
            head.width,
            as_operand(block.scores).transposed(),
            output_grad,
            grads.value,
            {.accumulates = true}});
    matmul({block.keys,
            block.queries,
            head.width,
            score_grads.transposed(),
            head.query.from(first, 0),
            grads.key,
            {.accumulates = true}});
    matmul(
        {block.queries, block.keys, head.width, score_grads, head.key, grads.query.from(first, 0)});
    first += block.queries;
  }
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
