#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "runtime/ir/placement.h"
#include "runtime/ir/traits.h"

/// The sharding rules of ops, which tensor parallelism and the batch axis share.
namespace tugline::sharding {

/// The label of a dimension that an op works along, and so needs whole. No dimension with a
/// negative label can be sharded.
inline constexpr int kWhole = -1;
/// The label of a dimension of size 1 that an op broadcasts.
inline constexpr int kBroadcast = -2;
/// The labels of a matmul's output features, and of the dimension that it sums over.
inline constexpr int kOutputFeatures = 1000;
inline constexpr int kContracted = 1001;

/// An input or result of an op, with a label for each dimension.
struct Operand {
  int variable;
  std::vector<int> labels;
  /// An input's index among the arguments, and in the list if that argument is one.
  int argument = 0;
  int item = -1;
  /// A result of a backward op is the sum over the dimensions with these labels.
  std::vector<int> sums = {};
  /// A backward op must be sharded as this input is, which its forward op has saved.
  bool leads = false;

  /// Returns -1 if no dimension has that label.
  int dim_of(int label) const;
};

/// How an op's dimensions correspond, as in an einsum. Given only some indices of the dimensions
/// with one label, the op computes just those indices of its results.
struct Axes {
  enum class Kind : uint8_t {
    kPlain,
    /// The labels say nothing. The second argument has the result's sizes.
    kView,
    /// The second argument has the result's sizes.
    kExpand,
    /// The op takes ranges of the dimension that is `kWhole`.
    kSlice,
    /// The op takes single indices of that dimension, and drops it.
    kSelect,
    /// The inputs are two factors, and then perhaps an addend. A convolution counts too.
    kMatmul,
    /// The first input is a table of embeddings.
    kEmbedding,
    /// Only the batch dimension has a label. The arguments may hold its size.
    kBatched,
    /// The result is constant, or drawn from one distribution. The arguments hold its sizes.
    kFactory,
    /// The op tiles its input by its second argument. The labels say nothing.
    kRepeat,
  };

  Kind kind = Kind::kPlain;
  /// How the op combines the dimensions of its inputs that its first result lacks.
  ir::ReduceOp reduction = ir::ReduceOp::kNone;
  std::vector<Operand> inputs = {};
  /// These include a tensor that the op changes in place.
  std::vector<Operand> outputs = {};
};

/// Returns nothing for an op that has no rule. The shards of a random op draw other numbers than
/// the whole op would, from the same distribution.
std::optional<Axes> axes_of(const pb::Op& op, const Variables& variables);

/// The same, with the rules that only a sharded training step needs: those of the backward ops, and
/// those that label the heads of a GPU's attention, a batch norm's channels and experts' features.
std::optional<Axes> training_axes_of(const pb::Op& op, const Variables& variables);

/// Returns the index at which a slice of a dimension begins, whose `start` may count from the end.
inline int64_t first_index(int64_t start, int64_t size) {
  return std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
}

/// Returns the range that each result of a `kSlice` op takes from a static dimension. The list is
/// empty if the ranges are dynamic or strided.
std::vector<ir::Range> ranges_taken(const pb::Op& op, const Axes& axes, const Variables& variables);

}  // namespace tugline::sharding
