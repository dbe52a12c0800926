#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/sparse/row_math.h"

struct CUstream_st;

/// The sparse half of a training step, on a device. Every pointer is to the device's memory.
///
/// A call only enqueues: it neither allocates nor waits, so a CUDA graph can capture it. It throws
/// std::invalid_argument for sizes that it cannot take, and std::runtime_error for CUDA's errors.
/// Indices are trusted. The same input gives the same bits.
namespace tugline::gpu {

/// A stream, and scratch memory that any call may overwrite. Calls on one stream can share it.
struct Queue {
  CUstream_st* stream;
  /// Aligned to 256 bytes, as CUDA's and torch's allocations are.
  void* scratch;
  size_t scratch_bytes;
};

/// An index or position that reads as zeros and is never written. It pads a step to a fixed shape.
inline constexpr uint32_t kNoRow = ~uint32_t{0};

enum class Optimizer : uint8_t { kSgd, kAdagrad, kAdam, kShowClick };

/// A pass's cache, laid out as in runtime/sparse/rows.h.
struct Rows {
  Optimizer optimizer;
  int dim;
  RowSettings settings;
  size_t count;
  float* values;
  const uint64_t* keys;
  /// May be null.
  const int32_t* slots;
};

/// The keys of a batch: a bag for each slot of each example.
struct Bags {
  /// The row of each key. Keys after the last bag's are ignored.
  const uint32_t* positions;
  size_t keys;
  /// The number of keys in each bag. If it is null, each bag has one.
  const uint32_t* counts;
  size_t bags;
  bool takes_mean;
  int width;
};

/// Writes the visible part of row `indices[i]` to row i of `out`.
void read_rows(const Queue& queue, const Rows& rows, const uint32_t* indices, size_t count,
               float* out);

/// Writes a pooled row for each bag. An empty bag gives zeros.
void pool(const Queue& queue, const Bags& bags, const float* rows, float* pooled);

/// Turns the bags' gradients into show-click pushes, in place. Every `slots` bags share a label.
void count_shows(const Queue& queue, const Bags& bags, int slots, const float* labels,
                 int64_t global_examples, float* gradients);

/// Writes the gradients of all `rows`: for each, the sum over its bags in the order of the keys.
void unpool(const Queue& queue, const Bags& bags, const float* pooled_gradients, size_t rows,
            float* row_gradients);

/// Sums the gradients of equal indices, which are below `rows`, in input order. Both outputs are
/// `count` long and padded with kNoRow, so the host need not read a count back.
void merge_gradients(const Queue& queue, const uint32_t* indices, size_t count, size_t rows,
                     const float* gradients, int width, uint32_t* merged_indices, float* merged);

/// Applies row i of `gradients`, a whole push for its key, to row `indices[i]`. No index repeats.
void update_rows(const Queue& queue, const Rows& rows, const uint32_t* indices, size_t count,
                 const float* gradients);

/// The sums and histograms of the metrics. They start as zeros.
struct Tally {
  /// The sums of examples, loss and predictions. The negatives' and the positives' buckets follow.
  static constexpr size_t kSums = 3;
  static constexpr size_t size(int buckets) { return kSums + 2 * (buckets + size_t{1}); }

  int buckets;
  /// It is `size(buckets)` long, in the order in which the host's metrics take them.
  double* values;
  /// The number, from 1, of the first example whose logit was NaN. NaNs are not counted.
  int64_t* first_nan;
};

void add_scores(const Queue& queue, const float* logits, const float* labels, const float* weights,
                size_t count, const Tally& tally);

/// Returns the scratch memory for any call with at most `count` keys, bags, indices or examples.
/// It depends on the current device.
size_t scratch_bytes(size_t count);

/// One worker's part of a pass.
struct PassSizes {
  Optimizer optimizer;
  int dim;
  /// The rows in its cache.
  size_t rows;
  /// The size of all its steps' indices, counts, labels, weights and dense features.
  size_t step_bytes;
  /// The maxima over its steps.
  size_t keys, bags, wanted, served;
};

/// Returns the device memory for the cache, the steps, one step's buffers and the scratch memory.
/// The dense model is not counted, nor a next pass that is staged beside this one.
size_t pass_bytes(const PassSizes& sizes);

}  // namespace tugline::gpu
