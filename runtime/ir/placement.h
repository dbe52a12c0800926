#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "runtime/ir/symbolic_size.h"

namespace tugline::ir {

/// The indices from the first up to the second.
using Range = std::pair<int64_t, int64_t>;

enum class ReduceOp : uint8_t { kNone, kSum, kMean, kMax, kMin };

/// How a value is divided, as in DTensor: among the ranks of a tensor-parallel group, or among the
/// micro-batches of a step. Each has all of it, a shard of one dimension, or a partial reduction.
///
/// A sharded dimension consists of `blocks`, one after another, `repeats` times. A shard has the
/// same fraction of every block. Fused queries, keys and values are three blocks. Batch and heads
/// in one dimension are a block of heads that repeats for each row.
struct Placement {
  enum class Kind : uint8_t { kReplicated, kSharded, kPartial };

  static Placement sharded(int dim, int64_t repeats = 1) {
    return {Kind::kSharded, dim, {repeats}};
  }
  /// Equal blocks become one block that repeats.
  static Placement in_blocks(int dim, const std::vector<int64_t>& blocks, int origin);
  static Placement partial(ReduceOp reduce, int origin = -1) {
    return {.kind = Kind::kPartial, .reduce = reduce, .origin = origin};
  }

  bool is_replicated() const { return kind == Kind::kReplicated; }
  bool is_sharded() const { return kind == Kind::kSharded; }
  bool is_partial() const { return kind == Kind::kPartial; }
  /// Whether both are of one kind, and give the same indices to each shard.
  bool has_layout_of(const Placement& other) const {
    return kind == other.kind && dim == other.dim && repeats == other.repeats &&
           blocks == other.blocks;
  }
  /// The total length of the blocks.
  int64_t period() const;
  Placement on(int other_dim) const { return {kind, other_dim, repeats, blocks, reduce, origin}; }

  Kind kind = Kind::kReplicated;
  int dim = 0;
  SymSize repeats = {};
  /// With none, each repeat is a single block.
  std::vector<int64_t> blocks = {};
  ReduceOp reduce = ReduceOp::kNone;
  /// The op at which the value stopped being replicated, or -1.
  int origin = -1;
};

/// Returns the placement of a sharded value's view, if one dimension of it separates the shards.
std::optional<Placement> after_view(const Placement& placement, const SymShape& before,
                                    const SymShape& after);

/// Returns the placement of a range of the sharded dimension, if that range is whole blocks.
std::optional<Placement> after_slice(const Placement& placement, Range range);

/// Divides `count` items among `shards` in order. The first shards take the remainder.
Range even_shard(int64_t count, int shards, int index);

}  // namespace tugline::ir
