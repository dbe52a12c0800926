#pragma once

#include "cuda/sparse/ordered_sums.h"

/// The kernels that find equal indices, so that their gradients can be merged.
namespace tugline::gpu {

struct ListIndices {
  const uint32_t* indices;
  uint64_t* rows;
  uint32_t* places;

  TUGLINE_HOST_DEVICE void operator()(uint32_t place) const {
    rows[place] = indices[place];
    places[place] = place;
  }
};

struct KeepFirstOfRun {
  Runs runs;
  uint32_t* indices;

  TUGLINE_HOST_DEVICE void operator()(uint32_t place) const {
    indices[place] = runs.starts_at(place) ? static_cast<uint32_t>(runs.rows[place]) : kNoRow;
  }
};

}  // namespace tugline::gpu
