#pragma once

#include "cuda/sparse/packs.h"
#include "cuda/sparse/scratch.h"

/// Sums terms by row, in input order, without atomics: a stable sort makes a run
/// of each row's terms, and one thread adds up each column of a run.
///
/// A `Summand` has the types `Sum` and `Term`, `kPack`, `width`, and the functions `start(row)`,
/// `load(source, column)`, `add(sum, term)` and `store(sum, first position, row, column)`.
namespace tugline::gpu {

/// Returns the first position in the sorted `values` that holds at least `least`.
template <class T>
TUGLINE_HOST_DEVICE uint32_t first_at_least(const T* values, uint32_t begin, uint32_t end,
                                            T least) {
  while (begin < end) {
    const uint32_t middle = begin + (end - begin) / 2;
    if (values[middle] < least) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

struct Runs {
  /// A run of more terms is long.
  static constexpr uint32_t kShort = 16;

  const uint64_t* rows;
  const uint32_t* sources;
  uint32_t count;

  TUGLINE_HOST_DEVICE bool starts_at(uint32_t place) const {
    return place == 0 || rows[place - 1] != rows[place];
  }
  TUGLINE_HOST_DEVICE bool is_long(uint32_t first) const {
    return first + kShort < count && rows[first + kShort] == rows[first];
  }
};

/// Sorts the scratch's keys, which are kNoRow or below `rows`, and only by the bits that those use.
inline Runs sort_into_runs(const Queue& queue, const Scratch& scratch, size_t count, size_t rows) {
  int bits = 1;
  while (bits < 32 && rows >> bits != 0) ++bits;
  sort_pairs(queue, scratch.workspace, scratch.keys, scratch.sources, narrow(count), bits,
             scratch.sorted_keys, scratch.sorted_sources);
  return {scratch.sorted_keys, scratch.sorted_sources, narrow(count)};
}

/// Adds the terms of `sources` in order. `kAhead` terms and the next sources are loaded together.
template <uint32_t kAhead, class Summand>
TUGLINE_HOST_DEVICE void add_in_order(const Summand& summand, const uint32_t* sources,
                                      uint32_t count, uint32_t column, typename Summand::Sum& sum) {
  uint32_t done = 0;
  if (count >= kAhead) {
    uint32_t next[kAhead];
    TUGLINE_UNROLL
    for (uint32_t i = 0; i < kAhead; ++i) next[i] = sources[i];
    while (done + kAhead <= count) {
      typename Summand::Term terms[kAhead];
      TUGLINE_UNROLL
      for (uint32_t i = 0; i < kAhead; ++i) terms[i] = summand.load(next[i], column);
      done += kAhead;
      if (done + kAhead <= count) {
        TUGLINE_UNROLL
        for (uint32_t i = 0; i < kAhead; ++i) next[i] = sources[done + i];
      }
      TUGLINE_UNROLL
      for (uint32_t i = 0; i < kAhead; ++i) summand.add(sum, terms[i]);
    }
  }
  for (; done < count; ++done) summand.add(sum, summand.load(sources[done], column));
}

template <class Summand>
struct SumShortRuns {
  Runs runs;
  Summand summand;

  TUGLINE_HOST_DEVICE void operator()(uint32_t index) const {
    const auto [first, column] = cell_of<Summand::kPack>(index, summand.width);
    const uint64_t row = runs.rows[first];
    if (row == kNoRow || !runs.starts_at(first) || runs.is_long(first)) return;
    auto sum = summand.start(row);
    for (uint32_t place = first; place < runs.count && runs.rows[place] == row; ++place)
      summand.add(sum, summand.load(runs.sources[place], column));
    summand.store(sum, first, row, column);
  }
};

/// A hot key's sum cannot be split without changing its bits, but its loads can overlap. That takes
/// many registers, hence a kernel of its own. Every long run covers a multiple of kShort, so
/// only those positions get threads.
template <class Summand>
struct SumLongRuns {
  static constexpr uint32_t kAhead = 16;

  Runs runs;
  Summand summand;

  TUGLINE_HOST_DEVICE void operator()(uint32_t index) const {
    const auto [probe, column] = cell_of<Summand::kPack>(index, summand.width);
    const uint32_t place = probe * Runs::kShort;
    const uint32_t previous = probe == 0 ? 0 : place - Runs::kShort;
    const uint64_t row = runs.rows[place];
    if (row == kNoRow || (probe > 0 && runs.rows[previous] == row)) return;
    const uint32_t first = first_at_least(runs.rows, previous, place, row);
    if (!runs.is_long(first)) return;
    const uint32_t end = first_at_least(runs.rows, place, runs.count, row + 1);
    auto sum = summand.start(row);
    add_in_order<kAhead>(summand, runs.sources + first, end - first, column, sum);
    summand.store(sum, first, row, column);
  }
};

template <class Summand>
void sum_runs(const Queue& queue, const Runs& runs, const Summand& summand) {
  const size_t packs = summand.width / Summand::kPack;
  const size_t probes = (runs.count + Runs::kShort - 1) / Runs::kShort;
  launch(queue, probes * packs, SumLongRuns<Summand>{runs, summand});
  launch(queue, runs.count * packs, SumShortRuns<Summand>{runs, summand});
}

}  // namespace tugline::gpu
