#pragma once

#include <deque>
#include <random>
#include <span>
#include <vector>

#include "runtime/data/examples.h"

namespace tugline {

struct ExampleRef {
  float label() const { return chunk->labels[row]; }
  /// The offset of each slot's keys, and then their end.
  const uint32_t* offsets() const { return &chunk->offsets[size_t{row} * chunk->slots]; }

  const Examples* chunk;
  uint32_t row;
  float weight;
};

/// Forms global batches. They depend on the examples and these options, and on nothing else.
class ExampleStream {
 public:
  struct Options {
    size_t batch_size;
    int slots;
    int dense_width;
    /// It is rounded up to whole batches. With 0 the order is kept.
    size_t shuffle_window = 0;
    /// For negative downsampling. A negative that is kept has its weight divided by this rate.
    double negative_keep_rate = 1;
    uint64_t seed = 0;
    uint64_t epoch = 0;
  };

  ExampleStream(ExampleSource& source, const Options& options);

  /// The batch is valid until the next call. Only the last is short, and later ones are empty.
  std::span<const ExampleRef> next_batch();
  /// Makes `next_batch` return the latest batch again.
  void put_back(std::span<const ExampleRef> batch) { taken_ -= batch.size(); }

 private:
  void fill_window();
  bool read_chunk();

  ExampleSource& source_;
  Options options_;
  std::mt19937_64 random_;
  /// The chunks that the window refers to. The last may have further examples.
  std::deque<Examples> chunks_;
  uint32_t next_row_ = 0;
  bool is_exhausted_ = false;
  std::vector<ExampleRef> window_;
  size_t taken_ = 0;
};

}  // namespace tugline
