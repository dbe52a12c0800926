#pragma once

#include "tests/cuda/sparse/tools.h"

namespace tugline::gpu::checks {

constexpr int kSlots = 3;

/// A batch on the host, and what the kernels should make of it.
struct Batch {
  Indices positions;
  Indices counts;
  bool takes_mean;
  int width;

  /// Calls `visit(place in the bags, place in the rows, share)` for each column of each key.
  template <class Visit>
  void for_each_term(const Visit& visit) const {
    for (size_t bag = 0, key = 0; bag < counts.size(); ++bag) {
      for (uint32_t i = 0; i < counts[bag]; ++i, ++key) {
        const float share = takes_mean ? 1 / static_cast<float>(counts[bag]) : 1;
        for (int column = 0; column < width && positions[key] != kNoRow; ++column)
          visit(bag * width + column, size_t{positions[key]} * width + column, share);
      }
    }
  }

  Floats pooled(const Floats& rows) const {
    Floats sums(counts.size() * width);
    for_each_term([&](size_t bag, size_t row, float share) { sums[bag] += share * rows[row]; });
    return sums;
  }

  Floats unpooled(const Floats& gradients, size_t rows) const {
    Floats sums(rows * width);
    for_each_term(
        [&](size_t bag, size_t row, float share) { sums[row] += share * gradients[bag]; });
    return sums;
  }

  Floats pushes(Floats gradients, const Floats& labels, float examples) const {
    for (float& gradient : gradients) gradient *= -examples;
    for (size_t bag = 0; bag < counts.size(); ++bag) {
      gradients[bag * width] = takes_mean ? static_cast<float>(counts[bag]) : 1;
      gradients[bag * width + 1] = gradients[bag * width] * labels[bag / kSlots];
    }
    return gradients;
  }
};

constexpr size_t kBatchRows = 512;

/// Calls `check(queue, batch, bags)` for batches of every kind, with hot keys and padding.
template <class Check>
void for_each_batch(std::initializer_list<int> widths, const Check& check) {
  for (const int width : widths) {
    for (const size_t examples : {0, 1, 1500}) {
      for (int kind = 0; kind < 4; ++kind) {
        const bool has_counts = kind >= 2;
        Batch batch{{}, Indices(examples * kSlots, 1), kind % 2 == 1, width};
        size_t keys = 0;
        for (uint32_t& count : batch.counts) {
          if (has_counts) count = below(below(50) == 0 ? 70 : 4);
          keys += count;
        }
        const size_t spare = below(3);
        batch.positions = with_padding(zipf(keys + spare, kBatchRows));
        const Array<uint32_t> positions(batch.positions);
        const Array<uint32_t> counts(batch.counts);
        Bags bags{positions, positions.size(), counts, counts.size(), batch.takes_mean, width};
        if (!has_counts) bags.counts = nullptr;
        check(OwnQueue(std::max(bags.keys, bags.bags)), batch, bags);
      }
    }
  }
}

inline void check_pool() {
  for_each_batch({1, 8, 11, 36}, [](const Queue& queue, const Batch& batch, const Bags& bags) {
    const Floats rows = random_floats(kBatchRows * bags.width);
    for (const size_t shift : {0, 1}) {
      const Array<float> on_device(rows, shift);
      const Array<float> pooled(bags.bags * bags.width);
      pool(queue, bags, on_device, pooled);
      expect_equal("pooled", pooled.read(), batch.pooled(rows));
    }
  });
}

inline void check_unpool() {
  for_each_batch({1, 8, 11, 36}, [](const Queue& queue, const Batch& batch, const Bags& bags) {
    const Floats gradients = random_floats(bags.bags * bags.width);
    for (const size_t shift : {0, 1}) {
      const Array<float> on_device(gradients, shift);
      const Array<float> sums(kBatchRows * bags.width);
      unpool(queue, bags, on_device, kBatchRows, sums);
      expect_equal("gradients", sums.read(), batch.unpooled(gradients, kBatchRows));
    }
  });
}

inline void check_count_shows() {
  for_each_batch({4, 11}, [](const Queue& queue, const Batch& batch, const Bags& bags) {
    const Array<float> labels(random_labels(bags.bags / kSlots));
    const Array<float> gradients(random_floats(bags.bags * bags.width));
    const Floats expected = batch.pushes(gradients.read(), labels.read(), 3000);
    count_shows(queue, bags, kSlots, labels, 3000, gradients);
    expect_equal("pushes", gradients.read(), expected);
  });
}

inline void expect_merged(const Indices& indices, size_t rows, int width) {
  const Floats gradients = random_floats(indices.size() * width);
  std::map<uint32_t, Floats> expected;
  for (size_t i = 0; i < indices.size(); ++i) {
    if (indices[i] == kNoRow) continue;
    Floats& sum = expected.try_emplace(indices[i], width).first->second;
    for (int column = 0; column < width; ++column) sum[column] += gradients[i * width + column];
  }
  const OwnQueue queue(indices.size());
  const Array<uint32_t> given(indices), merged_indices(indices.size());
  const Array<float> terms(gradients), merged(gradients.size());
  merge_gradients(queue, given, given.size(), rows, terms, width, merged_indices, merged);
  const Floats sums = merged.read();
  const float* sum = sums.data();
  for (const uint32_t index : merged_indices.read()) {
    if (index != kNoRow) {
      expect(expected.count(index) == 1, "an index is repeated or made up");
      expect_equal("a merged gradient", Floats(sum, sum + width), expected[index]);
      expected.erase(index);
    }
    sum += width;
  }
  expect(expected.empty(), "an index is lost");
}

inline void check_merge() {
  for (const int width : {1, 8, 11}) {
    expect_merged({}, 0, width);
    expect_merged(Indices(20000, 0), 1, width);
    // Around a power of two, the last row's bits come closest to those of kNoRow.
    for (const size_t rows : {size_t{7}, size_t{8}, size_t{9}, size_t{5000}, size_t{kNoRow}})
      expect_merged(with_padding(zipf(6000, rows)), rows, width);
  }
}

inline void check_run_lengths() {
  for (size_t before = 0; before <= 34; ++before) {
    for (size_t length = 1; length <= 50; ++length) {
      Indices indices(length, 1);
      indices.resize(length + before, 0);
      indices.resize(indices.size() + below(2), 2);
      expect_merged(indices, 3, 1);
    }
  }
}

}  // namespace tugline::gpu::checks
