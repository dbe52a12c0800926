#pragma once

#include "tests/cuda/sparse/bag_cases.h"
#include "tests/cuda/sparse/row_cases.h"

namespace tugline::gpu::checks {

using Doubles = std::vector<double>;

struct OwnTally {
  static constexpr int kBuckets = 4095;

  void add(const Floats& logits, const Floats& labels, const Floats& weights) const {
    const OwnQueue queue(logits.size());
    const Array<float> device_logits(logits), device_labels(labels), device_weights(weights);
    add_scores(queue, device_logits, device_labels, device_weights, logits.size(),
               {kBuckets, values, first_nan});
    drain();
  }

  Array<double> values{Doubles(Tally::size(kBuckets))};
  Array<int64_t> first_nan{std::vector<int64_t>{0}};
};

inline void check_scores() {
  const OwnTally tally, again;
  Doubles expected(tally.values.size());
  for (const size_t count : {0, 1, 32, 33, 1025, 40000}) {
    Floats logits = random_floats(count);
    Floats weights = random_floats(count);
    const Floats labels = random_labels(count);
    for (size_t i = 0; i < count; ++i) {
      logits[i] = i % 100 == 7 ? std::copysign(200.0F, logits[i]) : 20 * logits[i];
      weights[i] = std::abs(weights[i] * weights[i] * weights[i]);
      const double logit = logits[i];
      const double probability = 1 / (1 + std::exp(-logit));
      const auto bucket = static_cast<size_t>(probability * OwnTally::kBuckets);
      expected[0] += 1;
      expected[1] += weights[i] * std::log(1 + std::exp(labels[i] > 0 ? -logit : logit));
      expected[2] += weights[i] * probability;
      expected[3 + bucket + (labels[i] > 0 ? OwnTally::kBuckets + 1 : 0)] += weights[i];
    }
    tally.add(logits, labels, weights);
    again.add(logits, labels, weights);
  }
  const Doubles found = tally.values.read();
  // The loss and the predictions are added in another order.
  expect_equal("the tally", found, expected, 1e-11);
  expect_equal("buckets", Doubles(found.begin() + 3, found.end()),
               Doubles(expected.begin() + 3, expected.end()));
  expect_equal("a second tally", again.values.read(), found);
  expect(tally.first_nan.read()[0] == 0, "a NaN is made up");
}

inline void check_nan() {
  const OwnTally tally;
  const Floats ones(2000, 1);
  Floats logits(2000, 0);
  tally.add(logits, ones, ones);
  logits[1500] = logits[1100] = NAN;
  tally.add(logits, ones, ones);
  tally.add(logits, ones, ones);
  expect(tally.first_nan.read()[0] == 3101, "another example is named");
  const Doubles found = tally.values.read();
  expect(found[2] == 5996 * 0.5 && found[3 + 4096 + 2047] == 5996, "a NaN is counted");
}

/// One worker's pull and push. The pooled rows serve as their own gradient.
inline void check_replayed_step() {
  constexpr int kDim = 8;
  constexpr int kWidth = ShowClickRule::visible(kDim);
  constexpr size_t kExamples = 1000, kBags = kExamples * kSlots, kKeys = 3 * kBags, kServed = 400;
  Cache<ShowClickRule> cache(Optimizer::kShowClick, kDim, 1000);
  for (size_t row = 0; row < cache.rows.count; ++row)
    cache.row(row)[ShowClickRule::kWeight] = uniform();
  cache.device_values.write(cache.values);
  const OwnQueue queue(kKeys);
  const Array<uint32_t> served(kServed), positions(kKeys), counts(kBags), merged_indices(kServed);
  const Array<float> labels(kExamples), pooled(kBags * kWidth);
  const Array<float> wanted(kServed * kWidth), own(kServed * kWidth), merged(kServed * kWidth);
  const Bags bags{positions, kKeys, counts, kBags, true, kWidth};

  const auto step = [&] {
    read_rows(queue, cache.rows, served, kServed, wanted);
    pool(queue, bags, wanted, pooled);
    count_shows(queue, bags, kSlots, labels, kExamples, pooled);
    unpool(queue, bags, pooled, kServed, own);
    merge_gradients(queue, served, kServed, cache.rows.count, own, kWidth, merged_indices, merged);
    update_rows(queue, cache.rows, merged_indices, kServed, merged);
  };
  with_recording(step, [&](const auto& replay) {
    for (const size_t used : {400, 250, 1, 399}) {
      Indices rows = zipf(used, cache.rows.count);
      rows.resize(kServed, kNoRow);
      Batch batch{zipf(kKeys, used), Indices(kBags), true, kWidth};
      for (uint32_t& count : batch.counts) count = below(4);
      served.write(rows);
      positions.write(batch.positions);
      counts.write(batch.counts);
      labels.write(random_labels(kExamples));
      replay();

      const Floats pushes = batch.unpooled(
          batch.pushes(batch.pooled(cache.read_on_host(rows)), labels.read(), kExamples), kServed);
      std::map<uint32_t, Floats> sums;
      for (size_t i = 0; i < used * kWidth; ++i)
        sums.try_emplace(rows[i / kWidth], kWidth).first->second[i % kWidth] += pushes[i];
      for (const auto& [row, sum] : sums) cache.update_on_host(row, sum.data());
      expect_equal("rows", cache.device_values.read(), cache.values);
    }
  });
}

inline void check_pass_bytes() {
  // More bytes than 32 bits can count. An Adam row of 16 has 49 floats, a key and a slot.
  const PassSizes sizes{Optimizer::kAdam, 16, 100'000'000, 1'000'000, 9000, 5000, 3000, 4000};
  const size_t arrays = sizes.rows * (49 * 4 + 8 + 4) + sizes.step_bytes +
                        (2 * sizes.bags + 2 * sizes.wanted + 3 * sizes.served) * 16 * 4 +
                        sizes.served * 4 + scratch_bytes(sizes.keys);
  expect(pass_bytes(sizes) >= arrays, "they are too few");
  expect(pass_bytes(sizes) <= arrays + 4096, "they are more than alignment explains");
  for (size_t count = 1; count < 100'000'000; count += count / 3 + 1) {
    expect(scratch_bytes(count) <= scratch_bytes(count + count / 3 + 1),
           "a smaller step needs more scratch memory");
  }
}

template <class Call>
void expect_refusal(const char* words, const Call& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return expect(std::strstr(error.what(), words) != nullptr, error.what());
  }
  throw std::runtime_error(std::string("nothing said: ") + words);
}

inline void check_refusals() {
  const OwnQueue queue(10);
  const Array<uint32_t> indices(1000);
  const Array<float> values(1000);
  expect_refusal("bytes of scratch memory for 1000 items",
                 [&] { merge_gradients(queue, indices, 1000, 1, values, 1, indices, values); });
  const auto count_shows_of = [&](size_t bags, int width) {
    count_shows(queue, {indices, bags, nullptr, bags, false, width}, 1, values, 1, values);
  };
  expect_refusal("fewer than 2^31", [&] { count_shows_of(1 << 30, 11); });
  expect_refusal("width is 1", [&] { count_shows_of(1, 1); });
  expect_refusal("count of keys is 3", [&] {
    pool(queue, {indices, 3, nullptr, 4, false, 1}, values, values);
  });
  expect_refusal("dim is 0", [&] { read_rows(queue, Rows{}, indices, 1, values); });
}

}  // namespace tugline::gpu::checks
