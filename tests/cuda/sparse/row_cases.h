#pragma once

#include "tests/cuda/sparse/tools.h"

namespace tugline::gpu::checks {

constexpr RowSettings kSettings{0.05F, 0.01F, 7};

/// New rows, on the device and on the host.
template <class Rule>
struct Cache {
  Cache(Optimizer optimizer, int dim, size_t count, size_t shift = 0)
      : values(count * Rule::stored(dim)),
        keys(count),
        slots(count),
        device_values(values, shift),
        device_keys(count),
        device_slots(count),
        rows{optimizer, dim, kSettings, count, device_values, device_keys, device_slots} {
    for (size_t i = 0; i < count; ++i) {
      keys[i] = generator()();
      slots[i] = static_cast<int32_t>(below(26));
      Rule::create(kSettings, dim, keys[i], row(i));
    }
    device_values.write(values);
    device_keys.write(keys);
    device_slots.write(slots);
  }

  float* row(size_t index) { return &values[index * Rule::stored(rows.dim)]; }

  Floats read_on_host(const Indices& indices) {
    const int width = Rule::visible(rows.dim);
    Floats out(indices.size() * width);
    for (size_t i = 0; i < indices.size(); ++i) {
      if (indices[i] != kNoRow) std::copy_n(row(indices[i]), width, &out[i * width]);
    }
    return out;
  }

  /// As the CPU path does, a whole row at a time.
  void update_on_host(uint32_t index, const float* gradient) {
    Rule::update(kSettings, rows.dim, row(index), gradient, &keys[index],
                 rows.slots != nullptr ? &slots[index] : nullptr);
  }

  Floats values;
  std::vector<uint64_t> keys;
  std::vector<int32_t> slots;
  Array<float> device_values;
  Array<uint64_t> device_keys;
  Array<int32_t> device_slots;
  Rows rows;
};

template <class Rule>
void expect_rows_read(Optimizer optimizer) {
  const OwnQueue queue(0);
  for (const int dim : {1, 5, 8, 64}) {
    for (const size_t count : {0, 1, 777}) {
      Cache<Rule> cache(optimizer, dim, 300, count % 2 == 1 && dim == 64 ? 1 : 0);
      cache.values = random_floats(cache.values.size());
      cache.device_values.write(cache.values);
      const Array<uint32_t> indices(with_padding(zipf(count, cache.rows.count)));
      const Array<float> out(count * Rule::visible(dim));
      read_rows(queue, cache.rows, indices, count, out);
      expect_equal("rows", out.read(), cache.read_on_host(indices.read()));
    }
  }
}

inline void check_read_rows() {
  expect_rows_read<SgdRule>(Optimizer::kSgd);
  expect_rows_read<AdagradRule>(Optimizer::kAdagrad);
  expect_rows_read<AdamRule>(Optimizer::kAdam);
  expect_rows_read<ShowClickRule>(Optimizer::kShowClick);
}

/// A textbook's step for one value, in doubles.
struct Textbook {
  double value;
  double first = 0;
  double second = 0;
  int steps = 0;

  void update(Optimizer optimizer, double gradient) {
    if (optimizer == Optimizer::kAdagrad) {
      second += gradient * gradient;
      gradient /= std::sqrt(second) + 1e-10;
    } else if (optimizer == Optimizer::kAdam) {
      ++steps;
      first = 0.9 * first + 0.1 * gradient;
      second = 0.999 * second + 0.001 * gradient * gradient;
      gradient = first / (1 - std::pow(0.9, steps)) /
                 (std::sqrt(second / (1 - std::pow(0.999, steps))) + 1e-8);
    }
    value -= kSettings.lr * gradient;
  }
};

template <class Rule>
void expect_rows_updated(Optimizer optimizer, int dim, size_t shift) {
  constexpr size_t kRows = 200;
  const bool counts_clicks = optimizer == Optimizer::kShowClick;
  const int width = Rule::visible(dim);
  const OwnQueue queue(0);
  Cache<Rule> cache(optimizer, dim, kRows, shift);
  if (shift != 0) cache.rows.slots = nullptr;
  std::vector<Textbook> last_column(kRows);
  for (size_t row = 0; row < kRows; ++row) last_column[row].value = cache.row(row)[width - 1];

  for (const size_t count : {150, 0, 1, 200, 99, 131, 177}) {
    const Indices indices = with_padding(distinct_rows(count, kRows));
    Floats gradients = random_floats(count * width);
    for (size_t i = 0; i < count; ++i) {
      float* gradient = &gradients[i * width];
      if (counts_clicks) {
        // Rows earn their vectors at different steps, and a few values reach the bound.
        const uint32_t shows = below(12);
        gradient[0] = static_cast<float>(shows);
        gradient[1] = static_cast<float>(below(shows + 1));
        if (below(30) == 0) gradient[width - 1] *= 1e6F;
      }
      if (indices[i] == kNoRow) continue;
      cache.update_on_host(indices[i], gradient);
      last_column[indices[i]].update(optimizer, gradient[width - 1]);
    }
    const Array<uint32_t> device_indices(indices);
    const Array<float> device_gradients(gradients);
    update_rows(queue, cache.rows, device_indices, count, device_gradients);
    // CUDA's expm1f may round otherwise than the host's.
    expect_equal("rows", cache.device_values.read(), cache.values,
                 kOnGpu && optimizer == Optimizer::kAdam ? 1e-6 : 0);
  }
  const Floats values = cache.device_values.read();
  for (size_t row = 0; row < kRows && !counts_clicks; ++row) {
    expect(std::abs(values[row * Rule::stored(dim) + dim - 1] - last_column[row].value) < 1e-6,
           "a value is not the textbook's");
  }
}

template <class Rule>
void check_update(Optimizer optimizer) {
  for (const int dim : {1, 4, 8, 9, 16, 64}) {
    for (const size_t shift : {0, 1}) expect_rows_updated<Rule>(optimizer, dim, shift);
  }
}

/// A push of 0.8 over two shows, twice, to a new row.
inline void check_worked_example() {
  using Rule = ShowClickRule;
  const OwnQueue queue(0);
  const Cache<Rule> cache(Optimizer::kShowClick, 8, 1);
  const Array<uint32_t> index(Indices{0});
  const Array<float> push(Floats{2, 0, 0.8F, 1, 1, 1, 1, 1, 1, 1, 1});
  for (const Floats& expected : {Floats{2, 0.02F, 0.16F, 0}, Floats{4, 0.039487F, 0.32F, 0}}) {
    update_rows(queue, cache.rows, index, 1, push);
    const Floats row = cache.device_values.read();
    const Floats found{row[Rule::kShow], row[Rule::kWeight],
                       row[Rule::visible(8) + Rule::kWeightSquares], row[Rule::kVector]};
    expect_equal("show, weight, squares and vector", found, expected, 1e-6);
  }
}

}  // namespace tugline::gpu::checks
