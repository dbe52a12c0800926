#include "runtime/compiler/sharding/axes.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <string_view>

namespace tugline::sharding {
namespace {

using Labels = std::vector<int>;

/// Attention needs these dimensions whole, and its result has their sizes.
constexpr int kSequence = -3;
constexpr int kHeadDim = -4;

/// The labels of the dimensions that index tensors give begin here.
constexpr int kIndexed = 100;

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
    if (op_.type() == ir::kSizeOp) return map(whole_at({dim(1)}), {});
    if (op_.type() == ir::kPagedAttentionOp) return paged_attention();
    if (!op_.type().starts_with("aten::") || results_.empty() || op_.arguments().empty()) return {};
    const Rule* rule = find_rule();
    return rule != nullptr && is_met(rule->requirement) ? rule->apply(*this) : std::nullopt;
  }

  std::optional<Axes> label_for_training() {
    const bool is_known = op_.type().starts_with("aten::") && !results_.empty();
    const Rule* rule = is_known ? find_training_rule() : nullptr;
    if (rule == nullptr) return label();
    return is_met(rule->requirement) ? rule->apply(*this) : std::nullopt;
  }

 private:
  using Kind = Axes::Kind;
  using Reduction = ir::ReduceOp;
  using Result = std::optional<Axes>;

  /// What a rule requires of a call. Each level includes those before it.
  enum Requirement : uint8_t { kNothing, kWritesOnlySelf, kOutOfPlace, kFirstHasDims };
  struct Rule {
    Requirement requirement;
    Result (*apply)(Labeller&);
  };

  /// A rule for a new op goes into this table. A key without a namespace covers all overloads.
  const Rule* find_rule() const {
    // The tables are never destroyed, because a thread may outlive its process's static objects.
    // clang-format off
#define RULE(requirement, call) Rule{requirement, [](Labeller& op) -> Result { return op.call; }}
    static const auto* const by_trait = new std::map<ir::Trait, Rule>{
        {ir::kGpuAttention,          RULE(kNothing, batched_attention())},
        {ir::kFactory,               RULE(kWritesOnlySelf, factory())},
        {ir::kElementwise,           RULE(kWritesOnlySelf, pointwise())},
        {ir::kAdvancedIndexing,      RULE(kWritesOnlySelf, index(op.name() != "index"))},
        {ir::kElementwiseLoss,       RULE(kOutOfPlace, loss(2))},
        {ir::kMatmul,                RULE(kOutOfPlace, matmul(ir::first_factor(op.op_)))},
        {ir::kNllLoss,               RULE(kFirstHasDims, nll_loss())},
        {ir::kSearch,                RULE(kFirstHasDims, along_last(0))},
        {ir::kAlongOneDim,           RULE(kFirstHasDims, same(op.whole_at({op.dim(1)})))},
        {ir::kAlongLastTwoDims,      RULE(kFirstHasDims, along_last(2))},
        {ir::kReduction,             RULE(kFirstHasDims, reduction())},
        {ir::kReshape,               RULE(kFirstHasDims, unlabelled(Kind::kView))},
        {ir::kTranspose,             RULE(kFirstHasDims, transpose())}};
    static const auto* const by_name = new std::map<std::string_view, Rule>{
        {"_scaled_dot_product_flash_attention_for_cpu", RULE(kNothing, attention())},
        {"cat",                      RULE(kWritesOnlySelf, join(false))},
        {"stack",                    RULE(kWritesOnlySelf, join(true))},
        {"tril",                     RULE(kWritesOnlySelf, along_last(2))},
        {"triu",                     RULE(kWritesOnlySelf, along_last(2))},
        {"gather",                   RULE(kWritesOnlySelf, gather())},
        {"scatter",                  RULE(kWritesOnlySelf, gather())},
        {"scatter_add",              RULE(kWritesOnlySelf, gather())},
        {"scatter_reduce",           RULE(kWritesOnlySelf, gather())},
        {"binary_cross_entropy",     RULE(kOutOfPlace, loss(3))},
        {"binary_cross_entropy_with_logits", RULE(kOutOfPlace, loss(4))},
        {"aten::expand",             RULE(kOutOfPlace, expand())},
        {"aten::repeat",             RULE(kOutOfPlace, unlabelled(Kind::kRepeat))},
        {"index_select",             RULE(kFirstHasDims, index_select())},
        {"multinomial",              RULE(kFirstHasDims, along_last(1))},
        {"native_group_norm",        RULE(kFirstHasDims, group_norm())},
        {"mkldnn_rnn_layer",         RULE(kFirstHasDims, mkldnn_rnn())},
        {"_cudnn_rnn",               RULE(kFirstHasDims, cudnn_rnn())},
        {"dot",                      RULE(kFirstHasDims, dot())},
        {"convolution",              RULE(kFirstHasDims, convolution())},
        {"native_batch_norm",        RULE(kFirstHasDims, batch_norm())},
        {"native_layer_norm",        RULE(kFirstHasDims, along_last(op.list_size(1)))},
        {"constant_pad_nd",          RULE(kFirstHasDims, pad())},
        {"embedding",                RULE(kFirstHasDims, embedding())},
        {"aten::slice.Tensor",       RULE(kFirstHasDims, slice())},
        {"aten::split.Tensor",       RULE(kFirstHasDims, split())},
        {"aten::split_with_sizes",   RULE(kFirstHasDims, split())},
        {"aten::select.int",         RULE(kFirstHasDims, select())},
        {"aten::unbind.int",         RULE(kFirstHasDims, select())},
        {"squeeze",                  RULE(kFirstHasDims, squeeze())},
        {"aten::unsqueeze",          RULE(kFirstHasDims, new_dim(wrap(op.integer(1), op.rank() + 1)))},
        {"aten::view_as_real",       RULE(kFirstHasDims, new_dim(op.rank()))},
        {"aten::view_as_complex",    RULE(kFirstHasDims, map(op.last_whole(1), counting(op.rank() - 1)))}};
    // clang-format on
    for (const std::string_view key : {std::string_view(op_.type()), name()}) {
      if (const auto found = by_name->find(key); found != by_name->end()) return &found->second;
    }
    for (const auto& [trait, rule] : *by_trait) {
      if (has_trait(op_, trait)) return &rule;
    }
    return nullptr;
  }

  const Rule* find_training_rule() const {
    // clang-format off
    static const auto* const by_name = new std::map<std::string_view, Rule>{
        {"_grouped_mm",                   RULE(kFirstHasDims, grouped_matmul())},
        {"_fused_rms_norm",               RULE(kFirstHasDims, along_last(op.list_size(1)))},
        {"_fused_rms_norm_backward",      RULE(kFirstHasDims, norm_backward({0, 1, 3}))},
        {"native_layer_norm_backward",    RULE(kFirstHasDims, norm_backward({0, 1, 3, 4}))},
        {"native_batch_norm",             RULE(kNothing, by_channels())},
        {"native_batch_norm_backward",    RULE(kNothing, led_by(1, op.by_channels()))},
        {"cudnn_batch_norm",              RULE(kNothing, by_channels())},
        {"cudnn_batch_norm_backward",     RULE(kNothing, led_by(5, op.by_channels()))},
        {"_softmax_backward_data",        RULE(kFirstHasDims, all_alike(op.whole_at({op.dim(2)})))},
        {"_log_softmax_backward_data",    RULE(kFirstHasDims, all_alike(op.whole_at({op.dim(2)})))},
        {"max_pool2d_with_indices_backward", RULE(kFirstHasDims, all_alike(op.last_whole(2)))},
        {"adaptive_max_pool2d_backward",  RULE(kFirstHasDims, all_alike(op.last_whole(2)))},
        {"avg_pool2d_backward",           RULE(kFirstHasDims, all_alike(op.last_whole(2)))},
        {"_adaptive_avg_pool2d_backward", RULE(kFirstHasDims, all_alike(op.last_whole(2)))},
        {"convolution_backward",          RULE(kFirstHasDims, convolution_backward())},
        {"embedding_dense_backward",      RULE(kFirstHasDims, embedding_backward())},
        {"slice_backward",                RULE(kFirstHasDims, same(op.whole_at({op.dim(2)}), Kind::kExpand))},
        {"select_backward",               RULE(kFirstHasDims, select_backward())},
        {"_scaled_dot_product_flash_attention_for_cpu_backward", RULE(kNothing, by_heads())},
        {"_scaled_dot_product_flash_attention_backward",     RULE(kNothing, led_by(5, op.by_heads()))},
        {"_scaled_dot_product_cudnn_attention_backward",     RULE(kNothing, led_by(5, op.by_heads()))},
        {"_scaled_dot_product_efficient_attention_backward", RULE(kNothing, led_by(6, op.by_heads()))}};
    static const auto* const by_trait = new std::map<ir::Trait, Rule>{
        {ir::kGpuAttention,               RULE(kNothing, by_heads())},
        {ir::kElementwiseBackward,        RULE(kOutOfPlace, pointwise())}};
#undef RULE
    // clang-format on
    if (const auto found = by_name->find(name()); found != by_name->end()) return &found->second;
    for (const auto& [trait, rule] : *by_trait) {
      if (has_trait(op_, trait)) return &rule;
    }
    return nullptr;
  }

  bool is_met(Requirement requirement) const {
    if (requirement == kNothing) return true;
    if (!op_.aliases().empty()) return false;
    if (!op_.writes().empty()) return requirement == kWritesOnlySelf && writes_only_self();
    return requirement != kFirstHasDims || (op_.arguments(0).has_variable() && rank() > 0);
  }

  static Axes factory() { return {Kind::kFactory}; }
  Axes along_last(int count) { return same(last_whole(count)); }
  Axes split() { return same(whole_at({dim(2)}), Kind::kSlice); }
  Axes group_norm() const { return batched({{0, 0}}, {0, 0, 0}); }
  Axes mkldnn_rnn() const { return batched({{0, 1}, {5, 0}, {6, 0}}, {1, 0, 0}); }

  Axes unlabelled(Kind kind) {
    return map(Labels(rank(), kWhole), Labels(result().sizes_size(), kWhole), kind);
  }

  Axes expand() {
    const Labels made = counting(result().sizes_size());
    return map(broadcast(0, made), made, Kind::kExpand);
  }

  Axes slice() {
    const bool takes_all = !op_.arguments(2).has_list() && !op_.arguments(2).has_variable() &&
                           integer(2) == 0 && integer(4) == 1 &&
                           integer(3) == std::numeric_limits<int64_t>::max();
    return takes_all ? along_last(0) : same(whole_at({dim(1)}), Kind::kSlice);
  }

  /// The list has two widths for each dimension, from the last. It may give leading ones zeros.
  Axes pad() {
    Labels padded;
    for (int i = 0; i < list_size(1); ++i) {
      const pb::Value& width = op_.arguments(1).list().items(i);
      if (!width.has_integer() || width.integer() != 0) padded.push_back(rank() - 1 - i / 2);
    }
    return same(whole_at(padded));
  }

  Axes select() {
    Labels made = counting(rank());
    std::erase(made, dim(1));
    return map(whole_at({dim(1)}), made, Kind::kSelect);
  }

  Axes squeeze() {
    // A shard may have the size 1 where the whole tensor does not.
    const bool has_dims = op_.arguments_size() > 1;
    Labels read = has_dims ? whole_at(dims(1)) : Labels(rank(), kWhole);
    Labels made;
    for (int d = 0; d < rank(); ++d) {
      if (!has_dims && tensor(0).sizes(d) != 1) read[d] = d;
      if (read[d] != kWhole || tensor(0).sizes(d) != 1) made.push_back(read[d]);
    }
    return map(read, made, has_dims ? Kind::kPlain : Kind::kBatched);
  }

  Axes new_dim(int at) {
    Labels made = counting(rank());
    made.insert(made.begin() + at, kWhole);
    return map(counting(rank()), made);
  }

  Axes transpose() {
    Labels made = name() == "permute" ? dims(1) : counting(rank());
    if (name() == "t") std::ranges::reverse(made);
    if (name() == "transpose") std::swap(made[dim(1)], made[dim(2)]);
    return map(counting(rank()), made);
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
    // An op that also returns indices has no partial form, since they would count within a shard.
    const std::string_view op = results_.size() == 1 ? name() : "";
    if (op == "sum") axes_.reduction = Reduction::kSum;
    if (op == "mean") axes_.reduction = Reduction::kMean;
    if (op == "max" || op == "amax" || op == "any" || op == "_is_any_true")
      axes_.reduction = Reduction::kMax;
    if (op == "min" || op == "amin" || op == "all" || op == "_is_all_true")
      axes_.reduction = Reduction::kMin;
    return map(whole_at(along), made);
  }

  /// The first `tensors` arguments broadcast, and the next one is an `at::Reduction`.
  Axes loss(int tensors) {
    const Labels elements = labels_of_loss(tensors, rank());
    for (int i = 0; i < tensors; ++i) {
      if (op_.arguments(i).has_variable()) read(i, broadcast(i, elements));
    }
    return make(axes_.reduction == Reduction::kNone ? elements : Labels());
  }

  /// The mean is over the targets that count. Their number is the unlabelled second result.
  Axes nll_loss() {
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

  /// Takes pairs of an argument and its batch dimension, and that dimension of the first results.
  Axes batched(const std::vector<std::pair<int, int>>& arguments, const Labels& results) const {
    Axes axes{Kind::kBatched};
    const auto labels = [&](int variable, int dim) {
      Labels all(variables_[variable].sizes_size(), kWhole);
      all.at(dim) = variables_[variable].sizes(dim) == 1 ? kBroadcast : 0;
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

  /// A dimension can be sharded only if all tensors have the same size there.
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
    if (name() == "gather") indices[dim(1)] = kIndexed;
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
      if (!item.has_variable()) return false;
      const std::string& dtype = variables_[item.variable()].dtype();
      return dtype == "bool" || dtype == "uint8";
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

  /// Handles `x[mask] = number`, where the mask may come after whole dimensions.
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

  Axes matmul(int first) {
    // An addend would be added to each partial sum.
    if (first == 0) axes_.reduction = Reduction::kSum;
    const auto batched = [&](Labels labels) {
      if (result().sizes_size() == 3) labels.insert(labels.begin(), 0);
      return labels;
    };
    read(first, batched({1, kContracted}));
    read(first + 1, batched({kContracted, kOutputFeatures}));
    if (first == 1) read_broadcast(0, batched({1, kOutputFeatures}));
    return make(batched({1, kOutputFeatures}), Kind::kMatmul);
  }

  Axes convolution() {
    const bool has_bias = op_.arguments(2).has_variable();
    // A weight's shard is contiguous, and the weight's layout decides the result's.
    if (op_.arguments(6).boolean() || !is_contiguous(tensor(1)) || integer(8) != 1 ||
        (has_bias && tensor(2).kind() != pb::Variable::STATE)) {
      return batched({{0, 0}}, {0});
    }
    const auto with_pixels = [&](Labels labels) {
      labels.resize(rank(), kWhole);
      return labels;
    };
    read(0, with_pixels({0, kContracted}));
    read(1, with_pixels({kOutputFeatures, kContracted}));
    if (has_bias) read(2, {kOutputFeatures});
    return make(with_pixels({0, kOutputFeatures}), Kind::kMatmul);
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
    const Labels queries{0, 1, kSequence, kHeadDim};
    read(0, queries);
    for (const int i : {1, 2}) {
      read(i, {0, tensor(i).sizes(1) == 1 ? kBroadcast : 1, kWhole, kHeadDim});
    }
    read_broadcast(5, {0, 1, kWhole, kWhole});
    axes_.outputs.push_back({results_.at(0), queries});
    axes_.outputs.push_back({results_.at(1), {0, 1, kSequence}});
    return axes_;
  }

  /// Each rank then caches only its own heads.
  Axes paged_attention() {
    read(0, {kWhole, 1, kSequence, kHeadDim});
    for (const int i : {1, 2})
      read(i, {kWhole, tensor(i).sizes(1) == 1 ? kBroadcast : 1, kSequence, kHeadDim});
    if (op_.arguments(7).has_variable()) read(7, {1});
    return make({kWhole, kSequence, 1, kHeadDim});
  }

  Axes embedding() {
    Labels made = counting(tensor(1).sizes_size());
    // `scale_grad_by_freq` divides each gradient by how often the whole batch has that index.
    if (op_.arguments(3).boolean()) std::ranges::fill(made, kWhole);
    read(0, {kContracted, kOutputFeatures});
    read(1, made);
    made.push_back(kOutputFeatures);
    return make(made, Kind::kEmbedding);
  }

  /// The third argument divides the rows among the groups, or with two matrices what is summed.
  std::optional<Axes> grouped_matmul() {
    if (rank() != 2 || op_.arguments(3).has_variable()) return {};
    if (tensor(1).sizes_size() == 2) {
      read(0, {1, kWhole});
      read(1, {kWhole, kOutputFeatures});
      return make({kWhole, 1, kOutputFeatures});
    }
    read(0, {kWhole, kContracted});
    read(1, {kWhole, kContracted, kOutputFeatures});
    return make({kWhole, kOutputFeatures}, Kind::kMatmul);
  }

  /// Labels each tensor that has the first one's number of dimensions.
  Axes all_alike(const Labels& labels) {
    for (int i = 0; i < op_.arguments_size(); ++i) {
      if (op_.arguments(i).has_variable() && tensor(i).sizes_size() == rank()) read(i, labels);
    }
    return make(labels);
  }

  /// Labels each input and result for which `labels_of` returns any labels.
  template <class LabelsOf>
  Axes by_shape(const LabelsOf& labels_of) {
    for (int i = 0; i < op_.arguments_size(); ++i) {
      if (!op_.arguments(i).has_variable()) continue;
      if (const Labels labels = labels_of(tensor(i)); !labels.empty()) read(i, labels);
    }
    for (const int variable : results_) {
      if (const Labels labels = labels_of(variables_[variable]); !labels.empty())
        axes_.outputs.push_back({variable, labels});
    }
    return axes_;
  }

  Axes by_channels() {
    return by_shape([&](const pb::Variable& variable) {
      Labels labels(variable.sizes_size(), kWhole);
      // The statistics are empty in evaluation, and cuDNN's workspace has bytes.
      if (element_count(variable) == 0 || variable.dtype() == "uint8") labels.clear();
      if (!labels.empty()) labels[labels.size() > 1 ? 1 : 0] = 1;
      return labels;
    });
  }

  Axes by_heads() {
    by_shape([](const pb::Variable& variable) {
      if (variable.sizes_size() < 3) return Labels();
      Labels labels(variable.sizes_size(), kWhole);
      for (const int d : {0, 1}) labels[d] = variable.sizes(d) == 1 ? kBroadcast : d;
      return labels;
    });
    // The gradient of keys, values or a bias that all heads share is a sum over the heads.
    for (Operand& output : axes_.outputs) output.sums = {0, 1};
    return axes_;
  }

  static Axes led_by(int argument, Axes axes) {
    for (Operand& input : axes.inputs) input.leads = input.argument == argument;
    return axes;
  }

  void write(int result, const Labels& labels, const Labels& sums = {}) {
    if (result < op_.results_size() && op_.results(result).has_variable())
      axes_.outputs.push_back({op_.results(result).variable(), labels, 0, -1, sums});
  }

  /// `rows` are the arguments that have a value for each row.
  Axes norm_backward(const std::vector<int>& rows) {
    const int count = list_size(2);
    for (const int argument : rows) read(argument, last_whole(count));
    write(0, last_whole(count));
    for (const int result : {1, 2}) write(result, Labels(count, kWhole), counting(rank() - count));
    return axes_;
  }

  /// The gradient of the bias has no rule for the input channels, on which it does not depend.
  std::optional<Axes> convolution_backward() {
    if (op_.arguments(7).boolean() || !is_contiguous(tensor(2)) || integer(9) != 1) return {};
    const auto with_pixels = [&](Labels labels) {
      labels.resize(rank(), kWhole);
      return labels;
    };
    read(0, with_pixels({0, kOutputFeatures}));
    read(1, with_pixels({0, kContracted}));
    read(2, with_pixels({kOutputFeatures, kContracted}));
    write(0, with_pixels({0, kContracted}), {kOutputFeatures});
    write(1, with_pixels({kOutputFeatures, kContracted}), {0});
    write(2, {kOutputFeatures}, {0});
    return axes_;
  }

  Axes embedding_backward() {
    Labels gradient(rank(), kWhole);
    gradient.back() = kOutputFeatures;
    return map(gradient, {kWhole, kOutputFeatures});
  }

  Axes select_backward() {
    Axes axes = new_dim(wrap(integer(2), rank() + 1));
    axes.kind = Kind::kExpand;
    return axes;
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
      labels.end()[-back] = sizes[sizes.size() - back] == 1 ? kBroadcast : made.end()[-back];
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

  /// Reads an argument that names one dimension of the first tensor, or a list of them.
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
  int list_size(int argument) const { return op_.arguments(argument).list().items_size(); }
  std::string_view name() const { return ir::base_name(op_.type()); }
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

std::optional<Axes> axes_of(const pb::Op& op, const Variables& variables) {
  return Labeller(op, variables).label();
}

std::optional<Axes> training_axes_of(const pb::Op& op, const Variables& variables) {
  return Labeller(op, variables).label_for_training();
}

std::vector<ir::Range> ranges_taken(const pb::Op& op, const Axes& axes,
                                    const Variables& variables) {
  if (inputs_of(op).size() != 1) return {};
  const int dim = axes.inputs[0].dim_of(kWhole);
  int64_t begin = 0;
  if (ir::base_name(op.type()) == "slice") {
    if (op.arguments(4).integer() != 1) return {};
    begin = first_index(op.arguments(2).integer(), variables[axes.inputs[0].variable].sizes(dim));
  }
  std::vector<ir::Range> ranges;
  for (const Operand& output : axes.outputs) {
    ranges.emplace_back(begin, begin + variables[output.variable].sizes(dim));
    begin = ranges.back().second;
  }
  return ranges;
}

}  // namespace tugline::sharding
