#pragma once

#include "cuda/sparse/ordered_sums.h"
#include "runtime/ctr/bag_math.h"

/// The kernels that pool rows into the model's input, and send its gradient back to the rows.
namespace tugline::gpu {

/// The rows of one bag, as `add_in_order` takes them.
template <int kFloats>
struct RowsOfBag {
  using Sum = Pack<kFloats>;
  using Term = Pack<kFloats>;

  const float* rows;
  int width;
  float share;

  TUGLINE_HOST_DEVICE Term load(uint32_t row, uint32_t column) const {
    Term term{};
    if (row != kNoRow) load_pack<kFloats>(rows + size_t{row} * width + column, term.at);
    return term;
  }
  TUGLINE_HOST_DEVICE void add(Sum& sum, const Term& term) const {
    add_scaled(sum.at, term.at, share, kFloats);
  }
};

template <int kFloats>
struct Pool {
  Bags bags;
  /// For each bag, where its keys end. It is null if each bag has one key.
  const uint32_t* ends;
  const float* rows;
  float* pooled;

  TUGLINE_HOST_DEVICE void operator()(uint32_t index) const {
    const auto [bag, column] = cell_of<kFloats>(index, bags.width);
    const uint32_t keys = ends != nullptr ? bags.counts[bag] : 1;
    const uint32_t first = ends != nullptr ? ends[bag] - keys : bag;
    Pack<kFloats> sum{};
    add_in_order<4>(RowsOfBag<kFloats>{rows, bags.width, share_in_bag(keys, bags.takes_mean)},
                    bags.positions + first, keys, column, sum);
    store_pack<kFloats>(sum.at, pooled + size_t{index} * kFloats);
  }
};

struct ListKeysOfBags {
  Bags bags;
  const uint32_t* ends;
  uint64_t* rows;
  uint32_t* bag_of_key;

  TUGLINE_HOST_DEVICE void operator()(uint32_t key) const {
    const auto count = static_cast<uint32_t>(bags.bags);
    const uint32_t bag = ends != nullptr ? first_at_least(ends, 0, count, key + 1) : key;
    rows[key] = bag < count ? bags.positions[key] : kNoRow;
    bag_of_key[key] = bag;
  }
};

/// Gradients, as `sum_runs` takes them.
template <int kFloats>
struct Gradients {
  static constexpr int kPack = kFloats;
  using Sum = Pack<kFloats>;
  struct Term {
    float at[kFloats];
    uint32_t keys;
  };

  const float* terms;
  /// For each term, how many keys it is divided among. It is null for sum pooling.
  const uint32_t* shared_by;
  int width;
  float* sums;
  /// Whether a sum goes to its row, or to the first position of its run.
  bool stores_by_row;

  TUGLINE_HOST_DEVICE Sum start(uint64_t /*row*/) const { return {}; }
  TUGLINE_HOST_DEVICE Term load(uint32_t source, uint32_t column) const {
    Term term;
    load_pack<kFloats>(terms + size_t{source} * width + column, term.at);
    term.keys = shared_by != nullptr ? shared_by[source] : 1;
    return term;
  }
  TUGLINE_HOST_DEVICE void add(Sum& sum, const Term& term) const {
    add_scaled(sum.at, term.at, share_in_bag(term.keys, shared_by != nullptr), kFloats);
  }
  TUGLINE_HOST_DEVICE void store(const Sum& sum, uint32_t first, uint64_t row,
                                 uint32_t column) const {
    store_pack<kFloats>(sum.at, sums + (stores_by_row ? row : first) * width + column);
  }
};

/// The show and the click, with which a show-click row begins.
constexpr uint32_t kCounters = ShowClickRule::kWeight;

struct CountShows {
  Bags bags;
  uint32_t slots;
  const float* labels;
  float examples;
  float* gradients;

  TUGLINE_HOST_DEVICE void operator()(uint32_t index) const {
    const auto [bag, column] = cell_of(index, bags.width);
    const uint32_t shows = bags.takes_mean && bags.counts != nullptr ? bags.counts[bag] : 1;
    // This thread builds a push of only the counters and its own column.
    float push[] = {0, 0, gradients[index]};
    count_show(push, kCounters + 1, static_cast<float>(shows), labels[bag / slots], examples);
    gradients[index] = column == 0 ? push[0] : (column == 1 ? push[1] : push[2]);
  }
};

}  // namespace tugline::gpu
