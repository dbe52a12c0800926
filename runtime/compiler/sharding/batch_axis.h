#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "runtime/compiler/sharding/axes.h"
#include "runtime/ir/graph.h"

/// Propagates the batch axis through the forward pass of a whole batch, by the rules of axes.h. The
/// shards are micro-batches: each block of a sharded dimension goes through all rows in order.
namespace tugline::sharding {

/// The placements of some variables.
using Placements = std::map<int, ir::Placement>;

/// What is known beside the program. The same Python code has also run on one micro-batch, and may
/// have done something else there.
struct BatchQuery {
  int64_t rows = 0;
  int64_t micro_batch_rows = 0;
  /// The feeds that are sharded.
  Placements feeds = {};
  /// For each variable that has a counterpart in the micro-batch, the sizes of that.
  std::map<int, std::vector<int64_t>> micro_batch_sizes = {};
  /// The ops that the micro-batch lacks or calls with other arguments, and those in which only
  /// sizes and offsets differ.
  std::set<int> differing = {};
  std::set<int> resized = {};
  /// The variables that get a gradient, and the weights, whose values only the stages have.
  std::set<int> differentiable = {};
  std::set<int> weights = {};
  /// Tests whether an op that has no rule keeps rows apart, with its tensors sharded like that.
  std::function<bool(int op, const Placements&)> probe = {};
};

/// How a micro-batch's value of a variable relates to the whole batch's.
struct BatchValue {
  enum class Kind : uint8_t {
    /// The placement says it all.
    kTensor,
    /// It is sharded like `arange(rows)`, but each micro-batch counts from 0.
    kRowNumbers,
    /// It is a number that follows from how many rows there are.
    kSize,
    /// Its producer needs the whole batch. The placement has only the origin, where rows first mix.
    kTail,
    /// It is a side result that only the backward pass can read. It too has only an origin.
    kOpaque,
  };

  bool is_replicated() const { return kind == Kind::kTensor && placement.is_replicated(); }
  bool is_sharded() const { return kind == Kind::kTensor && placement.is_sharded(); }
  bool has_rows() const { return placement.is_sharded(); }

  ir::Placement placement = {};
  Kind kind = Kind::kTensor;
  /// The difference between consecutive row numbers.
  int64_t step = 1;
};

struct BatchAxis {
  /// For each op, whether it leads to a fetch, a guard or state.
  std::vector<bool> is_live;
  std::vector<bool> is_in_tail;
  /// For each op, whether its module writes a buffer, and so sees each micro-batch by itself.
  std::vector<bool> keeps_statistics;
  /// For each op of the tail, the op at which rows first mix.
  std::vector<int> origins;
  /// One for each variable.
  std::vector<BatchValue> values;
  /// For each storage, whether cheap ops compute it from the batch, before any stage runs.
  std::vector<bool> is_early;
  /// For each storage, whether it follows from such statistics, and so differs between
  /// micro-batches although it counts as replicated.
  std::vector<bool> is_local;
  /// The storages that are produced before the tail and changed in it. Only the tail reads them.
  std::set<int> overwritten;
};

/// The program has no blocks and no backward pass.
BatchAxis follow_batch_axis(const pb::Program& program, const BatchQuery& query);

/// Whether the op is a matmul, a convolution, an embedding or a similar layer.
bool is_layer(const pb::Op& op, const Variables& variables);

}  // namespace tugline::sharding
