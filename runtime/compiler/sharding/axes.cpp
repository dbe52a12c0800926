#include "runtime/compiler/sharding/axes.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <string>

namespace tugline::sharding {
namespace {

using Labels = std::vector<int>;

/// Attention needs these dimensions whole, and its result has their sizes.
constexpr int kPlaces = -3;
constexpr int kWidth = -4;

/// The labels of the dimensions that index tensors give begin here.
constexpr int kIndexed = 100;

constexpr std::string_view kPointwise =
    "_to_copy abs add addcdiv addcmul alias atan bernoulli bitwise_and bitwise_not bitwise_or "
    "bitwise_xor ceil celu clamp clamp_max clamp_min clone copy cos detach div elu empty_like eq "
    "erf exp expm1 exponential fill floor floor_divide full_like ge gelu gt hardshrink hardsigmoid "
    "hardswish hardtanh isinf isnan isneginf le leaky_relu lerp log log1p logical_and logical_not "
    "logical_or lt masked_fill maximum minimum mish mul nan_to_num native_dropout ne neg normal "
    "ones_like poisson pow _prelu_kernel rand_like randint_like randn_like random reciprocal relu "
    "remainder round rsqrt rsub sigmoid sign silu sin softplus softshrink sqrt sub tanh threshold "
    "uniform where xlogy zero zeros_like";
/// They read all of their second tensor for each element of their first.
constexpr std::string_view kSearches = "isin bucketize";
/// Their second argument is the dimension that they work along.
constexpr std::string_view kAlongOne = "_softmax _safe_softmax _log_softmax cumsum cumprod";
constexpr std::string_view kAlongLastTwo =
    "max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d "
    "upsample_nearest2d upsample_bilinear2d";
/// They read at most the type of a tensor.
constexpr std::string_view kFills =
    "new_empty new_full new_ones new_zeros empty full ones zeros rand randn randint";
/// Their second and third arguments, if any, are the dimensions and whether to keep them.
constexpr std::string_view kReductions =
    "aten::mean aten::mean.dim aten::sum aten::sum.dim_IntList aten::amax aten::amin aten::max "
    "aten::max.dim aten::min aten::min.dim aten::any aten::any.dim aten::any.dims aten::all "
    "aten::all.dim aten::all.dims aten::logsumexp aten::argmax aten::argmin "
    "aten::_is_all_true aten::_is_any_true";
/// Their third argument is how they reduce, as `at::Reduction` numbers it.
constexpr std::string_view kLosses = "mse_loss smooth_l1_loss huber_loss soft_margin_loss";
constexpr std::string_view kGpuAttentions =
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_cudnn_attention";

Labels counting(int count) {
  Labels labels(count);
  std::iota(labels.begin(), labels.end(), 0);
  return labels;
}

class Labeller {
 public:
  Labeller(const pb::Op& op, const Variables& variables)
      : op_(op), variables_(variables), results_(outputs_of(op)) {
    if (results_.empty()) results_.assign(op.writes().begin(), op.writes().end());
  }

  std::optional<Axes> label() {
    const std::string_view name = plain_name(op_);
    if (op_.type() == "tugline::size") return map(whole_at({dim(1)}), {});
    if (!op_.type().starts_with("aten::") || results_.empty() || op_.arguments().empty()) return {};
    if (name == "_scaled_dot_product_flash_attention_for_cpu") return attention();
    if (is_among(name, kGpuAttentions)) return batched_attention();
    if (!op_.aliases().empty() || (!op_.writes().empty() && !writes_only_self())) return {};
    if (is_among(name, kFills)) return Axes{Kind::kFill};
    if (is_among(name, kPointwise)) return pointwise();
    if (is_among(name, "cat stack")) return join(name == "stack");
    if (!op_.arguments(0).has_variable()) return {};
    if (is_among(name, "tril triu")) return same(last_whole(2));
    if (is_among(name, "index index_put _index_put_impl")) return index(name != "index");
    if (is_among(name, "gather scatter scatter_add scatter_reduce")) return gather();
    if (!op_.writes().empty()) return {};
    if (is_among(name, kLosses)) return loss(2, 2);
    if (name == "binary_cross_entropy") return loss(3, 3);
    if (name == "binary_cross_entropy_with_logits") return loss(4, 4);
    if (rank() == 0 && !is_among(name, "addmm baddbmm expand repeat")) return {};
    if (is_among(name, "nll_loss_forward nll_loss2d_forward")) return likelihood();
    if (is_among(name, kSearches)) return same(counting(rank()));
    if (is_among(name, "index_select")) return index_select();
    if (is_among(name, "multinomial")) return same(last_whole(1));
    if (is_among(name, "native_group_norm")) return batched({{0, 0}}, {0, 0, 0});
    if (name == "mkldnn_rnn_layer") return batched({{0, 1}, {5, 0}, {6, 0}}, {1, 0, 0});
    if (name == "_cudnn_rnn") return cudnn_rnn();
    if (name == "dot") return dot();
    if (is_among(name, kAlongOne)) return same(whole_at({dim(1)}));
    if (is_among(name, kAlongLastTwo)) return same(last_whole(2));
    if (is_among(op_.type(), kReductions)) return reduction();
    if (is_among(op_.type(), "aten::mm aten::bmm")) return product(0);
    if (is_among(op_.type(), "aten::addmm aten::baddbmm")) return product(1);
    if (name == "convolution") return convolution().value_or(batched({{0, 0}}, {0}));
    if (name == "native_batch_norm") return batch_norm();
    if (name == "native_layer_norm") return same(last_whole(op_.arguments(1).list().items_size()));
    if (name == "constant_pad_nd")
      return same(last_whole(op_.arguments(1).list().items_size() / 2));
    if (name == "embedding") return lookup();
    return rearrangement();
  }

 private:
  using Kind = Axes::Kind;
  using Reduction = Axes::Reduction;

  std::optional<Axes> rearrangement() {
    const std::string& type = op_.type();
    const Labels all = counting(rank());
    Labels made = all;
    if (is_among(type, "aten::view aten::_unsafe_view")) {
      return map(Labels(rank(), kWhole), Labels(result().sizes_size(), kWhole), Kind::kView);
    }
    if (type == "aten::repeat") {
      return map(Labels(rank(), kWhole), Labels(result().sizes_size(), kWhole), Kind::kRepeat);
    }
    if (type == "aten::expand") {
      made = counting(result().sizes_size());
      return map(broadcast(0, made), made, Kind::kExpand);
    }
    if (type == "aten::slice.Tensor") {
      const bool takes_all = !op_.arguments(2).has_list() && !op_.arguments(2).has_variable() &&
                             integer(2) == 0 && integer(4) == 1 &&
                             integer(3) == std::numeric_limits<int64_t>::max();
      return takes_all ? same(all) : same(whole_at({dim(1)}), Kind::kCut);
    }
    if (is_among(type, "aten::split.Tensor aten::split_with_sizes")) {
      return same(whole_at({dim(2)}), Kind::kCut);
    }
    if (is_among(type, "aten::select.int aten::unbind.int")) {
      std::erase(made, dim(1));
      return map(whole_at({dim(1)}), made, Kind::kPick);
    }
    if (is_among(type, "aten::squeeze aten::squeeze.dim aten::squeeze.dims")) {
      // A share may have the size 1 where the whole has not.
      Labels read = op_.arguments_size() > 1 ? whole_at(dims(1)) : Labels(rank(), kWhole);
      if (op_.arguments_size() == 1) axes_.kind = Kind::kBatched;
      for (const int d : all) {
        if (op_.arguments_size() == 1 && tensor(0).sizes(d) != 1) read[d] = d;
      }
      made.clear();
      for (const int d : all) {
        if (read[d] != kWhole || tensor(0).sizes(d) != 1) made.push_back(read[d]);
      }
      return map(read, made, axes_.kind);
    }
    if (type == "aten::view_as_complex") return map(last_whole(1), counting(rank() - 1));
    if (type == "aten::view_as_real") {
      made.push_back(kWhole);
    } else if (type == "aten::t") {
      std::ranges::reverse(made);
    } else if (type == "aten::transpose.int") {
      std::swap(made[dim(1)], made[dim(2)]);
    } else if (type == "aten::permute") {
      made = dims(1);
    } else if (type == "aten::unsqueeze") {
      made.insert(made.begin() + wrap(integer(1), rank() + 1), kWhole);
    } else {
      return {};
    }
    return map(all, made);
  }

  Axes pointwise() {
    const Labels made = counting(result().sizes_size());
    for (int i = 0; i < op_.arguments_size(); ++i) read_broadcast(i, made);
    return make(made);
  }

  Axes join(bool adds_dim) {
    Labels made = counting(result().sizes_size());
    const int along = wrap(integer(1), result().sizes_size());
    made[along] = kWhole;
    Labels read = made;
    if (adds_dim) std::erase(read, kWhole);
    const auto& items = op_.arguments(0).list().items();
    for (int i = 0; i < items.size(); ++i) {
      // `cat` passes over an empty vector, whatever the others' shape.
      if (variables_[items[i].variable()].sizes_size() != std::ssize(read)) continue;
      axes_.inputs.push_back({items[i].variable(), read, 0, i});
    }
    return make(made);
  }

  std::optional<Axes> reduction() {
    const bool has_dims = op_.arguments_size() > 2;
    const Labels along = has_dims && !dims(1).empty() ? dims(1) : counting(rank());
    Labels made = whole_at(along);
    if (!has_dims || !op_.arguments(2).boolean()) std::erase(made, kWhole);
    // Indices would count from the start of a part.
    const std::string_view name = results_.size() == 1 ? plain_name(op_) : "";
    if (name == "sum") axes_.reduction = Reduction::kSum;
    if (name == "mean") axes_.reduction = Reduction::kMean;
    if (is_among(name, "max amax any _is_any_true")) axes_.reduction = Reduction::kMax;
    if (is_among(name, "min amin all _is_all_true")) axes_.reduction = Reduction::kMin;
    return map(whole_at(along), made);
  }

  /// Its first so many arguments are tensors that broadcast.
  Axes loss(int tensors, int how) {
    const Labels elements = labels_of_loss(how, rank());
    for (int i = 0; i < tensors; ++i) {
      if (op_.arguments(i).has_variable()) read(i, broadcast(i, elements));
    }
    return make(axes_.reduction == Reduction::kNone ? elements : Labels());
  }

  /// Its mean is over the targets that count. The second result, which has no label, is how many.
  Axes likelihood() {
    const Labels targets = labels_of_loss(3, tensor(1).sizes_size());
    Labels scores = targets;
    scores.insert(scores.begin() + (rank() > 1 ? 1 : 0), kWhole);
    read(0, scores);
    read(1, targets);
    results_.resize(1);
    return make(axes_.reduction == Reduction::kNone ? targets : Labels());
  }

  Labels labels_of_loss(int how, int dims) {
    if (integer(how) == 0) return counting(dims);
    axes_.reduction = integer(how) == 1 ? Reduction::kMean : Reduction::kSum;
    Labels labels(dims, kWhole);
    return labels;
  }

  Axes dot() {
    axes_.reduction = Reduction::kSum;
    read(1, {kWhole});
    return map({kWhole}, {});
  }

  /// From the dimension of the batch in each of some arguments, and in the first results.
  Axes batched(const std::vector<std::pair<int, int>>& arguments, const Labels& results) const {
    Axes axes{Kind::kBatched};
    const auto labels = [&](int variable, int dim) {
      Labels all(variables_[variable].sizes_size(), kWhole);
      all.at(dim) = variables_[variable].sizes(dim) == 1 ? kRepeated : 0;
      return all;
    };
    for (const auto& [argument, dim] : arguments) {
      const pb::Value& value = op_.arguments(argument);
      if (value.has_variable())
        axes.inputs.push_back({value.variable(), labels(value.variable(), dim), argument});
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const pb::Value& value = op_.results(static_cast<int>(i));
      if (value.has_variable() && variables_[value.variable()].sizes_size() > results[i])
        axes.outputs.push_back({value.variable(), labels(value.variable(), results[i])});
    }
    return axes;
  }

  Axes batched_attention() const {
    std::vector<std::pair<int, int>> arguments{{0, 0}, {1, 0}, {2, 0}};
    if (op_.arguments(3).has_variable() && tensor(3).sizes_size() == 4)
      arguments.emplace_back(3, 0);
    return batched(arguments, {0});
  }

  Axes cudnn_rnn() const {
    constexpr int kBatchFirst = 10;
    const int dim = op_.arguments(kBatchFirst).boolean() ? 0 : 1;
    return batched({{0, dim}, {4, 1}, {5, 1}}, {dim, 1, 1});
  }

  /// Its tensors differ in size only along its dimension, or else it needs them whole.
  std::optional<Axes> gather() {
    if (rank() == 0) return {};
    const std::vector<int> inputs = inputs_of(op_);
    Labels labels = counting(rank());
    for (const int input : inputs) {
      const auto& sizes = variables_[input].sizes();
      if (sizes.size() != rank()) return {};
      for (int d = 0; d < rank(); ++d) {
        if (d == dim(1) || sizes[d] != tensor(0).sizes(d)) labels[d] = kWhole;
      }
    }
    Labels indices = labels;
    if (plain_name(op_) == "gather") indices[dim(1)] = kIndexed;
    read(2, indices);
    if (inputs.size() > 2) read(3, labels);
    return map(labels, indices);
  }

  Axes index_select() {
    Labels made = counting(rank());
    made[dim(1)] = kIndexed;
    read(2, Labels(tensor(2).sizes_size(), kIndexed));
    return map(whole_at({dim(1)}), made);
  }

  std::optional<Axes> index(bool puts) {
    const auto& items = op_.arguments(1).list().items();
    const auto is_mask = [&](const pb::Value& item) {
      return item.has_variable() && is_among(variables_[item.variable()].dtype(), "bool uint8");
    };
    if (std::ranges::any_of(items, is_mask)) return puts ? fill_by_mask() : std::nullopt;
    Labels indexed;
    int count = 0;
    for (int i = 0; i < items.size(); ++i) {
      if (!items[i].has_variable()) continue;
      indexed.push_back(i);
      count = std::max(count, variables_[items[i].variable()].sizes_size());
    }
    if (indexed.empty()) return {};
    Labels given(count);
    std::iota(given.begin(), given.end(), kIndexed);
    Labels taken = whole_at(indexed);
    std::erase(taken, kWhole);
    const bool are_adjacent = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
    taken.insert(taken.begin() + (are_adjacent ? indexed.front() : 0), given.begin(), given.end());
    read(0, whole_at(indexed));
    for (const int i : indexed) {
      const int variable = items[i].variable();
      axes_.inputs.push_back({variable, broadcast(variables_[variable], given), 1, i});
    }
    if (puts) read_broadcast(2, taken);
    return make(puts ? whole_at(indexed) : taken);
  }

  /// `x[mask] = number`, where the mask may come after whole dimensions.
  std::optional<Axes> fill_by_mask() {
    const auto& items = op_.arguments(1).list().items();
    if (inputs_of(op_).size() != 3 || element_count(tensor(2)) != 1) return {};
    const auto mask = std::ranges::find_if(items, &pb::Value::has_variable);
    const auto first = static_cast<int>(mask - items.begin());
    Labels labels(variables_[mask->variable()].sizes_size());
    std::iota(labels.begin(), labels.end(), first);
    read(0, counting(rank()));
    axes_.inputs.push_back({mask->variable(), labels, 1, first});
    return make(counting(rank()));
  }

  Axes product(int first) {
    // An addend would be in each part of the sum.
    if (first == 0) axes_.reduction = Reduction::kSum;
    const auto batched = [&](Labels labels) {
      if (result().sizes_size() == 3) labels.insert(labels.begin(), 0);
      return labels;
    };
    read(first, batched({1, kSummed}));
    read(first + 1, batched({kSummed, kGiven}));
    if (first == 1) read_broadcast(0, batched({1, kGiven}));
    return make(batched({1, kGiven}), Kind::kProduct);
  }

  std::optional<Axes> convolution() {
    const bool has_bias = op_.arguments(2).has_variable();
    // A slice is contiguous, and the weight's layout decides the result's.
    if (op_.arguments(6).boolean() || !is_contiguous(tensor(1))) return {};
    if (integer(8) != 1 || (has_bias && tensor(2).kind() != pb::Variable::STATE)) return {};
    const auto with_pixels = [&](Labels labels) {
      labels.resize(rank(), kWhole);
      return labels;
    };
    read(0, with_pixels({0, kSummed}));
    read(1, with_pixels({kGiven, kSummed}));
    if (has_bias) read(2, {kGiven});
    return make(with_pixels({0, kGiven}), Kind::kProduct);
  }

  std::optional<Axes> batch_norm() {
    for (int i = 1; i <= 4; ++i) {
      if (op_.arguments(i).has_variable()) read(i, {1});
    }
    if (op_.arguments(5).boolean()) {
      Labels channels(rank(), kWhole);
      channels[1] = 1;
      for (size_t i = 1; i < results_.size(); ++i) axes_.outputs.push_back({results_[i], {1}});
      results_.resize(1);
      return map(channels, channels, Kind::kBatched);
    }
    read(0, counting(rank()));
    std::ranges::rotate(axes_.inputs, axes_.inputs.end() - 1);
    // The other results are empty.
    results_.resize(1);
    return make(counting(rank()));
  }

  /// Keys and values may have fewer heads than queries.
  std::optional<Axes> attention() {
    if (op_.arguments(3).real() != 0 || op_.arguments(3).integer() != 0 || rank() != 4) return {};
    const Labels queries{0, 1, kPlaces, kWidth};
    read(0, queries);
    for (const int i : {1, 2}) {
      read(i, {0, tensor(i).sizes(1) == 1 ? kRepeated : 1, kWhole, kWidth});
    }
    read_broadcast(5, {0, 1, kWhole, kWhole});
    axes_.outputs.push_back({results_.at(0), queries});
    axes_.outputs.push_back({results_.at(1), {0, 1, kPlaces}});
    return axes_;
  }

  Axes lookup() {
    Labels made = counting(tensor(1).sizes_size());
    // It then divides each gradient by how often the whole batch has that index.
    if (op_.arguments(3).boolean()) std::ranges::fill(made, kWhole);
    read(0, {kSummed, kGiven});
    read(1, made);
    made.push_back(kGiven);
    return make(made, Kind::kLookup);
  }

  Axes same(const Labels& labels, Kind kind = Kind::kPlain) { return map(labels, labels, kind); }

  Axes map(const Labels& first, const Labels& made, Kind kind = Kind::kPlain) {
    read(0, first);
    return make(made, kind);
  }

  Axes make(const Labels& labels, Kind kind = Kind::kPlain) {
    for (const int variable : results_) axes_.outputs.push_back({variable, labels});
    axes_.kind = kind;
    return axes_;
  }

  void read(int argument, const Labels& labels) {
    axes_.inputs.push_back({op_.arguments(argument).variable(), labels, argument});
  }

  void read_broadcast(int argument, const Labels& made) {
    if (op_.arguments(argument).has_variable()) read(argument, broadcast(argument, made));
  }

  Labels broadcast(int argument, const Labels& made) const {
    return broadcast(tensor(argument), made);
  }

  static Labels broadcast(const pb::Variable& variable, const Labels& made) {
    const auto& sizes = variable.sizes();
    Labels labels(sizes.size(), kWhole);
    for (int back = 1; back <= std::min<int64_t>(sizes.size(), std::ssize(made)); ++back) {
      labels.end()[-back] = sizes[sizes.size() - back] == 1 ? kRepeated : made.end()[-back];
    }
    return labels;
  }

  Labels whole_at(const Labels& along) const {
    Labels labels = counting(rank());
    for (const int d : along) labels.at(d) = kWhole;
    return labels;
  }

  Labels last_whole(int count) const {
    Labels labels = counting(rank() - count);
    labels.resize(rank(), kWhole);
    return labels;
  }

  /// Of an argument that is one dimension of the first, or a list of them.
  Labels dims(int argument) const {
    if (op_.arguments(argument).has_integer()) return {dim(argument)};
    Labels all;
    for (const pb::Value& item : op_.arguments(argument).list().items()) {
      all.push_back(wrap(item.integer(), rank()));
    }
    return all;
  }

  bool writes_only_self() const {
    return op_.writes_size() == 1 && op_.writes(0) == op_.arguments(0).variable() &&
           outputs_of(op_).empty();
  }

  static int wrap(int64_t dim, int rank) { return static_cast<int>(dim < 0 ? dim + rank : dim); }
  int dim(int argument) const { return wrap(integer(argument), rank()); }
  int64_t integer(int argument) const { return op_.arguments(argument).integer(); }
  int rank() const { return tensor(0).sizes_size(); }
  const pb::Variable& tensor(int i) const { return variables_[op_.arguments(i).variable()]; }
  const pb::Variable& result() const { return variables_[results_.front()]; }

  const pb::Op& op_;
  const Variables& variables_;
  std::vector<int> results_;
  Axes axes_;
};

}  // namespace

bool is_among(std::string_view word, std::string_view words) {
  for (size_t begin = 0; begin < words.size();) {
    const size_t end = std::min(words.find(' ', begin), words.size());
    if (words.substr(begin, end - begin) == word) return true;
    begin = end + 1;
  }
  return false;
}

int Operand::dim_of(int label) const {
  const auto found = std::ranges::find(labels, label);
  return found == labels.end() ? -1 : static_cast<int>(found - labels.begin());
}

std::string_view plain_name(const pb::Op& op) {
  std::string_view name = op.type();
  name = name.substr(name.rfind(':') + 1);
  name = name.substr(0, name.find('.'));
  if (name.ends_with('_')) name.remove_suffix(1);
  return name;
}

std::optional<Axes> axes_of(const pb::Op& op, const Variables& variables) {
  return Labeller(op, variables).label();
}

}  // namespace tugline::sharding
