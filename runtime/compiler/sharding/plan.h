#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/compiler/sharding/graph.h"

namespace tugline::sharding {

/// An input that is whole, and of which an op needs only a share.
struct Need {
  /// Among the inputs of the op's `Axes`.
  int input;
  Split split;
  /// With none, the share is taken at run time.
  std::optional<Source> source;
};

/// An op that works on shares.
struct Step {
  enum class Ending { kStaysSplit, kAllReduce, kAllGather };
  /// That of its splits.
  int start;
  Ending ending = Ending::kStaysSplit;
  std::vector<Need> needs = {};
};

/// What is split, and how. It is the same on all ranks.
struct Plan {
  /// For each variable.
  std::vector<std::optional<Split>> splits;
  /// By op.
  std::map<int, Step> steps = {};
  /// By the op at which a split began: into how many units, such as heads, each piece is divided.
  std::map<int, int64_t> units = {};
  /// By weight: why a product or lookup does not split it.
  std::map<int, std::string> reasons = {};
};

/// What to try at a product or lookup that could begin a split.
struct Attempt {
  enum class Kind { kSplit, kGather, kNone };
  Kind kind = Kind::kSplit;
  /// Where the product's features divide into pieces.
  std::set<int64_t> cuts = {};
};

/// Splits that meet, and so stand or fall together.
struct Region {
  /// In order.
  std::vector<int> starts;
  /// It divides every piece.
  int64_t units = 0;
  /// Why it cannot be split, if so.
  std::string fault = {};
};

struct Trial {
  Plan plan;
  /// In order of their first ops.
  std::vector<Region> regions = {};
  /// It has added cuts, and must be repeated.
  bool has_new_cuts = false;
};

/// Begins a split wherever `attempts`, which are by op, do not forbid it, and follows them all.
Trial try_splits(const Graph& graph, std::map<int, Attempt>& attempts);

/// Gives up splits until all that are left are right, and worth their collectives.
Plan make_plan(const Graph& graph, int degree);

}  // namespace tugline::sharding
