#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/schedule/pipeline_graph.h"

namespace tugline {

/// The memory of a step that has been compiled for a layout.
struct CompiledMemory {
  /// For each stage, what a micro-batch's forward pass saves.
  std::vector<int64_t> saved_bytes;
  /// For each rank.
  std::vector<int64_t> peak_bytes;
};

/// Returns `layout` with the least recomputation that keeps each rank within `memory_bytes`. A rank
/// that cannot be kept within it gets the least memory that was found. `plain` is what `compile`
/// gives for `layout`, and it is called a few more times if that does not fit.
Layout fit_recomputation(Layout layout, const CompiledMemory& plain, int64_t memory_bytes,
                         const std::function<CompiledMemory(const Layout&)>& compile);

}  // namespace tugline
