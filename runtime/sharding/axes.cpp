#include "runtime/sharding/axes.h"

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

constexpr std::string_view kPointwise =
    "_to_copy abs add addcdiv addcmul alias atan bitwise_and bitwise_not bitwise_or ceil celu "
    "clamp clamp_max clamp_min clone copy cos detach div elu eq erf exp expm1 fill floor full_like "
    "ge gelu gt hardshrink hardsigmoid hardswish hardtanh isinf isnan isneginf le leaky_relu lerp "
    "log log1p logical_and logical_not logical_or lt masked_fill maximum minimum mish mul "
    "nan_to_num ne neg ones_like pow _prelu_kernel reciprocal relu round rsqrt rsub sigmoid sign "
    "silu sin softplus softshrink sqrt sub tanh threshold where zero zeros_like";
/// Their second argument is the dimension that they work along.
constexpr std::string_view kAlongOne = "_softmax _safe_softmax _log_softmax cumsum";
constexpr std::string_view kAlongLastTwo =
    "max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d "
    "upsample_nearest2d upsample_bilinear2d";
/// They read only the type of their tensor.
constexpr std::string_view kFactories = "new_empty new_full new_ones new_zeros";
/// Their second and third arguments are the dimensions and whether to keep them.
constexpr std::string_view kReductions =
    "aten::mean.dim aten::sum.dim_IntList aten::amax aten::amin aten::max.dim aten::min.dim "
    "aten::any.dim aten::all.dim aten::logsumexp";

bool is_among(std::string_view word, std::string_view words) {
  for (size_t begin = 0; begin < words.size();) {
    const size_t end = std::min(words.find(' ', begin), words.size());
    if (words.substr(begin, end - begin) == word) return true;
    begin = end + 1;
  }
  return false;
}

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
    if (op_.random_ordinal() != 0 || !op_.aliases().empty()) return {};
    if (!op_.writes().empty() && !writes_only_self()) return {};
    if (is_among(name, kPointwise)) return pointwise();
    if (is_among(name, "tril triu")) return same(last_whole(2));
    if (!op_.writes().empty()) return {};
    if (is_among(name, "cat stack")) return join(name == "stack");
    if (!op_.arguments(0).has_variable()) return {};
    if (is_among(name, kFactories)) return Axes();
    if (rank() == 0 && !is_among(name, "addmm baddbmm")) return {};
    if (is_among(name, kAlongOne)) return same(whole_at({dim(1)}));
    if (is_among(name, kAlongLastTwo)) return same(last_whole(2));
    if (is_among(op_.type(), kReductions)) return reduction();
    if (is_among(op_.type(), "aten::mm aten::bmm")) return product(0);
    if (is_among(op_.type(), "aten::addmm aten::baddbmm")) return product(1);
    if (name == "convolution") return convolution();
    if (name == "native_batch_norm") return batch_norm();
    if (name == "native_layer_norm") return same(last_whole(op_.arguments(1).list().items_size()));
    if (name == "constant_pad_nd")
      return same(last_whole(op_.arguments(1).list().items_size() / 2));
    if (name == "embedding") return lookup();
    return rearrangement();
  }

 private:
  using Kind = Axes::Kind;

  std::optional<Axes> rearrangement() {
    const std::string& type = op_.type();
    const Labels all = counting(rank());
    Labels made = all;
    if (is_among(type, "aten::view aten::_unsafe_view")) {
      return map(Labels(rank(), kWhole), Labels(result().sizes_size(), kWhole), Kind::kView);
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
    if (is_among(type, "aten::squeeze.dim aten::squeeze.dims")) {
      // A share may have the size 1 where the whole has not.
      const Labels read = whole_at(dims(1));
      made.clear();
      for (const int d : all) {
        if (read[d] != kWhole || tensor(0).sizes(d) != 1) made.push_back(read[d]);
      }
      return map(read, made);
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
    const Labels along = dims(1);
    if (along.empty()) return {};
    Labels made = whole_at(along);
    if (!op_.arguments(2).boolean()) std::erase(made, kWhole);
    return map(whole_at(along), made);
  }

  Axes product(int first) {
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
    if (op_.arguments(5).boolean()) return {};
    read(0, counting(rank()));
    for (int i = 1; i <= 4; ++i) {
      if (op_.arguments(i).has_variable()) read(i, {1});
    }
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
    const auto& sizes = tensor(argument).sizes();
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
