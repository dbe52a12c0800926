#pragma once

#include "cuda/sparse/packs.h"

/// The kernels that read and update the rows of a cache.
namespace tugline::gpu {

template <int kFloats>
struct ReadRows {
  static constexpr int kPack = kFloats;
  using Loaded = Pack<kFloats>;

  const float* rows;
  int stored;
  int visible;
  float* out;

  TUGLINE_HOST_DEVICE void load(Cell cell, uint32_t row, Loaded& pack) const {
    load_pack<kFloats>(rows + size_t{row} * stored + cell.column, pack.at);
  }
  TUGLINE_HOST_DEVICE void finish(Cell cell, uint32_t /*row*/, const Loaded& pack) const {
    store_pack<kFloats>(pack.at, out + size_t{cell.line} * visible + cell.column);
  }
};

/// A plain rule treats each column alone. So a thread makes a narrow row of its own columns and
/// their state, and gives that to the rule. It leaves the scalars, which its neighbours also read.
template <class Rule, int kFloats>
struct UpdateColumns {
  static constexpr int kPack = kFloats;
  static constexpr int kScalars = Rule::stored(0);
  static constexpr int kVectors = Rule::stored(1) - kScalars;
  struct Loaded {
    float row[Rule::stored(kFloats)];
    float gradient[kFloats];
  };

  Rows rows;
  const float* gradients;

  TUGLINE_HOST_DEVICE void load(Cell cell, uint32_t index, Loaded& narrow) const {
    const float* row = rows.values + size_t{index} * Rule::stored(rows.dim);
    TUGLINE_UNROLL
    for (int i = 0; i < kVectors; ++i)
      load_pack<kFloats>(row + i * rows.dim + cell.column, narrow.row + i * kFloats);
    TUGLINE_UNROLL
    for (int i = 0; i < kScalars; ++i)
      narrow.row[kVectors * kFloats + i] = row[kVectors * rows.dim + i];
    load_pack<kFloats>(gradients + size_t{cell.line} * rows.dim + cell.column, narrow.gradient);
  }

  TUGLINE_HOST_DEVICE void finish(Cell cell, uint32_t index, Loaded& narrow) const {
    if (index == kNoRow) return;
    Rule::update(rows.settings, kFloats, narrow.row, narrow.gradient, nullptr, nullptr);
    float* row = rows.values + size_t{index} * Rule::stored(rows.dim);
    TUGLINE_UNROLL
    for (int i = 0; i < kVectors; ++i)
      store_pack<kFloats>(narrow.row + i * kFloats, row + i * rows.dim + cell.column);
  }
};

/// Runs after UpdateColumns, and updates the scalars by applying the rule to a row of no columns.
template <class Rule>
struct UpdateScalars {
  Rows rows;
  const uint32_t* indices;

  TUGLINE_HOST_DEVICE void operator()(uint32_t line) const {
    if (indices[line] == kNoRow) return;
    float* end = rows.values + (size_t{indices[line]} + 1) * Rule::stored(rows.dim);
    Rule::update(rows.settings, 0, end - Rule::stored(0), nullptr, nullptr, nullptr);
  }
};

/// The rule sums over a row's columns in order, so one thread takes the row. It holds it in
/// registers, moved in wide packs, unless `kDim` is 0, which means any width.
template <int kDim>
struct UpdateShowClick {
  using Rule = ShowClickRule;

  Rows rows;
  const uint32_t* indices;
  const float* pushes;

  TUGLINE_HOST_DEVICE void operator()(uint32_t line) const {
    const uint32_t index = indices[line];
    if (index == kNoRow) return;
    float* row = rows.values + size_t{index} * Rule::stored(rows.dim);
    const float* push = pushes + size_t{line} * Rule::visible(rows.dim);
    const int32_t* slot = rows.slots != nullptr ? rows.slots + index : nullptr;
    if constexpr (kDim == 0) {
      Rule::update(rows.settings, rows.dim, row, push, rows.keys + index, slot);
    } else {
      constexpr int kStored = Rule::stored(kDim);
      static_assert(kStored % 4 == 0);
      float held[kStored];
      float held_push[Rule::visible(kDim)];
      TUGLINE_UNROLL
      for (int i = 0; i < kStored; i += 4) load_pack<4>(row + i, held + i);
      TUGLINE_UNROLL
      for (int i = 0; i < Rule::visible(kDim); ++i) held_push[i] = push[i];
      Rule::update(rows.settings, kDim, held, held_push, rows.keys + index, slot);
      TUGLINE_UNROLL
      for (int i = 0; i < kStored; i += 4) store_pack<4>(held + i, row + i);
    }
  }
};

}  // namespace tugline::gpu
