#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "messages/cluster.pb.h"
#include "runtime/ir/placement.h"
#include "runtime/rpc/rank_command.h"

/// Splits whole tensors into the parts that ranks hold, and joins them again.
namespace tugline {

/// What one rank holds of a piece of state: some rows of a tensor-parallel slice.
struct StatePart {
  /// Returns that part of the whole. It is a view, unless there is a slice.
  at::Tensor of(const at::Tensor& whole) const;

  int rank;
  std::optional<pb::Slice> slice = {};
  std::optional<ir::Range> rows = {};
};

/// The disjoint parts that tile a piece of state.
struct TiledState {
  std::string name;
  /// Those of the parameter or buffer that it belongs to.
  std::vector<int64_t> sizes;
  std::vector<StatePart> parts;
};

/// Returns a `Fetch` for each rank that has a part.
RankCommands fetch_parts(const std::vector<TiledState>& state);

/// Joins the answers to those commands, which are indexed by rank. State in one part is not copied.
/// Unset state is undefined or empty. A name that ends in `kNormSuffix` gives the whole's norm.
std::vector<at::Tensor> join_parts(const std::vector<TiledState>& state,
                                   const std::vector<BundlePtr>& answers);

}  // namespace tugline
