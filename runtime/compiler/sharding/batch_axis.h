#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "runtime/compiler/sharding/axes.h"

/// Follows the batch axis through the forward pass of a whole batch, by the rules of axes.h.
namespace tugline::sharding {

/// A dimension that goes through the batch's rows in order, `repeats` times. Each row may have
/// several neighbouring indices.
struct BatchDim {
  int dim = 0;
  int64_t repeats = 1;

  bool operator==(const BatchDim&) const = default;
};
/// By variable.
using BatchDims = std::map<int, BatchDim>;

/// What is known beside the program. The same Python code has also run on one micro-batch, and may
/// have done something else there.
struct BatchQuery {
  int64_t rows = 0;
  int64_t micro_batch_rows = 0;
  /// Those that are cut.
  BatchDims feeds = {};
  /// By variable, for those that have a counterpart.
  std::map<int, std::vector<int64_t>> micro_batch_sizes = {};
  /// The ops that the micro-batch lacks or gives other arguments, and those of which only sizes
  /// and offsets differ.
  std::set<int> differing = {};
  std::set<int> resized = {};
  /// The variables that get a gradient, and the weights, whose values only the stages have.
  std::set<int> differentiable = {};
  std::set<int> weights = {};
  /// For an op with no rule: whether it keeps rows apart, with its tensors cut so.
  std::function<bool(int op, const BatchDims&)> probe = {};
};

/// What a micro-batch has of a variable of the whole batch.
struct BatchPlacement {
  enum class Kind {
    kReplicated,
    kSharded,
    /// As `arange(rows)`: sharded, but each micro-batch counts from 0.
    kRowNumbers,
    /// A number that follows from how many rows there are.
    kSize,
    /// Its own sum, mean, maximum or minimum.
    kPartial,
    /// Nothing of use: the op that makes it needs the whole batch.
    kTail,
    /// A side result that only the backward pass can read.
    kOpaque,
  };
  Kind kind = Kind::kReplicated;
  BatchDim along = {};
  Axes::Reduction reduction = Axes::Reduction::kNone;
  /// Of row numbers, how far apart they are.
  int64_t step = 1;
  /// Of a partial or the tail, the op at which rows first met.
  int origin = -1;
};

struct BatchAxis {
  /// By op. The others lead to no fetch, guard or state.
  std::vector<bool> is_live;
  std::vector<bool> is_in_tail;
  /// Its module writes a buffer, and so sees each micro-batch by itself.
  std::vector<bool> keeps_statistics;
  /// For the tail, as in `BatchPlacement`.
  std::vector<int> origins;
  /// By variable.
  std::vector<BatchPlacement> placements;
  /// By storage: it follows from the batch by cheap ops, and so is known before any stage runs.
  std::vector<bool> is_early;
  /// It follows from such statistics, and so differs between micro-batches though it is replicated.
  std::vector<bool> is_local;
  /// The storages that are made before the tail and changed in it. Only the tail reads them.
  std::set<int> overwritten;
};

/// The program has no blocks and no backward pass.
BatchAxis follow_batch_axis(const pb::Program& program, const BatchQuery& query);

/// Whether it is a matmul, a convolution, a lookup or such a layer.
bool is_layer(const pb::Op& op, const Variables& variables);

}  // namespace tugline::sharding
