#pragma once

#include "cuda/sparse/ordered_sums.h"

/// Finding the keys, or the indices, that are equal.
namespace tugline::gpu {

struct NumberPlaces {
  uint32_t* places;

  TUGLINE_HOST_DEVICE void operator()(uint32_t place) const { places[place] = place; }
};

struct MarkStarts {
  Runs runs;
  uint32_t* marks;

  TUGLINE_HOST_DEVICE void operator()(uint32_t place) const {
    marks[place] = runs.starts_at(place) ? 1 : 0;
  }
};

struct WriteDistinct {
  Runs runs;
  const uint32_t* starts_so_far;
  uint64_t* distinct;
  uint32_t* distinct_count;
  uint32_t* inverse;

  TUGLINE_HOST_DEVICE void operator()(uint32_t place) const {
    const uint32_t run = starts_so_far[place] - 1;
    inverse[runs.sources[place]] = run;
    if (runs.starts_at(place)) distinct[run] = runs.rows[place];
    if (place + 1 == runs.count) *distinct_count = run + 1;
  }
};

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
