#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "runtime/ir/ops.h"

namespace tugline::sharding {

/// The label of a dimension that an op works along, and so needs whole. No dimension with
/// a negative label can be split.
inline constexpr int kWhole = -1;
/// The label of a dimension of size 1 that an op repeats.
inline constexpr int kRepeated = -2;
/// The labels of the features that a product gives, and of those that it sums over.
inline constexpr int kGiven = 1000;
inline constexpr int kSummed = 1001;

/// A tensor that an op reads or makes, with a label for each dimension.
struct Operand {
  int variable;
  std::vector<int> labels;
  /// Where an input stands among the arguments, and in the list if that argument is one.
  int argument = 0;
  int item = -1;

  /// -1 if it has no such dimension.
  int dim_of(int label) const;
};

/// How an op's dimensions correspond, as in an einsum: given only some indices of the dimensions
/// with one label, it computes just those indices of its results.
struct Axes {
  enum class Kind {
    kPlain,
    /// The labels say nothing; its second argument has the result's sizes.
    kView,
    /// Its second argument has the result's sizes.
    kExpand,
    /// It takes ranges of the dimension that is `kWhole`.
    kCut,
    /// It takes single indices of that dimension, and drops it.
    kPick,
    /// Its inputs are two factors, and then perhaps an addend.
    kProduct,
    /// Its first input is a table of embeddings.
    kLookup,
    /// A layer of which only the batch has a label. Its arguments may hold that size.
    kBatched,
    /// Its result is the same throughout, or drawn alike. Its arguments hold the sizes.
    kFill,
    /// It tiles its input, by its second argument. The labels say nothing.
    kRepeat,
  };
  /// What it makes of the dimensions of its inputs that its first result lacks.
  enum class Reduction { kNone, kSum, kMean, kMax, kMin };

  Kind kind = Kind::kPlain;
  Reduction reduction = Reduction::kNone;
  std::vector<Operand> inputs = {};
  /// What it changes in place is among them.
  std::vector<Operand> outputs = {};
};

/// Whether it is one of those words, which spaces divide.
bool is_among(std::string_view word, std::string_view words);

/// "add" for "aten::add_.Tensor".
std::string_view plain_name(const pb::Op& op);

/// None for an op that there is no rule for. The parts of a random op draw other numbers than the
/// whole, but alike.
std::optional<Axes> axes_of(const pb::Op& op, const Variables& variables);

}  // namespace tugline::sharding
