#include "runtime/compiler/sharding/step_placements.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/layouts.h"

namespace tugline::sharding {
namespace {

using ir::Placement;

Placement partial_sum() { return Placement::partial(ir::ReduceOp::kSum); }

bool is_one_range(const Placement& placement) {
  return placement.is_sharded() && placement.blocks.size() == 1 &&
         placement.repeats == ir::SymSize{1};
}

bool is_floating(const pb::Variable& variable) {
  return variable.dtype().find("float") != std::string::npos && !variable.sparse();
}

class StepPlacer {
 public:
  StepPlacer(const Analysis& analysis, const StateSlices& slices)
      : analysis_(analysis), of_state_(graph_.variables().size()) {
    for (int i = 0; i < graph_.variables().size(); ++i) {
      if (graph_.is_addressed_by_offset(i)) whole_storages_.insert(graph_[i].storage());
      if (!is_persistent(graph_[i])) continue;
      const pb::Variable& state = analysis.is_weight(i) ? graph_[i] : graph_[graph_[i].parameter()];
      const auto known = slices.find(state.name());
      // A flag that says whether there is a gradient has no dimensions.
      if (known == slices.end() || known->second.empty() || graph_[i].sizes().empty()) continue;
      of_state_[i] = placement_of(known->second);
      if (graph_[i].sparse() || !is_contiguous(state) ||
          state.sizes(of_state_[i].dim) != of_state_[i].period() * of_state_[i].repeats.factor) {
        throw Error(pb::Failure::CONFIG, "'", state.name(),
                    "' is sharded for tensor parallelism, and has since got another shape, another "
                    "layout or a sparse gradient; open a new Pipeline");
      }
    }
    find_summed_later();
  }

  StepPlacements run() && {
    // Memory that must be whole is found only at the op that shows it, so the pass may start over.
    for (bool is_settled = false; !is_settled;) {
      const size_t known = whole_storages_.size();
      held_ = of_state_;
      result_.ops.clear();
      has_replicated_term_.clear();
      sliced_.clear();
      tables_.clear();
      for (op_ = 0; op_ < graph_.size(); ++op_) settle(choose());
      is_settled = whole_storages_.size() == known;
    }
    for (const int storage : whole_storages_) {
      if (of_state_[storage].is_sharded() && graph_.is_written(storage))
        result_.state_to_copy.insert(storage);
    }
    return std::move(result_);
  }

 private:
  using Form = OpPlacements::Form;
  using Kind = Axes::Kind;
  using Choice = std::optional<OpPlacements>;

  Placement placement_of(const std::vector<pb::Slice>& slices) {
    std::vector<int64_t> blocks(slices[0].ranges_size());
    std::vector<int64_t> widths;
    int64_t unit = 0;
    for (const pb::Slice& slice : slices) {
      for (int i = 0; i < slice.ranges_size(); ++i)
        blocks[i] += slice.ranges(i).end() - slice.ranges(i).begin();
      unit = std::gcd(unit, widths.emplace_back(slice.ranges(0).end() - slice.ranges(0).begin()));
    }
    for (int64_t& width : widths) width /= unit;
    const auto [entry, is_new] = origins_.emplace(widths, result_.shards.size());
    if (is_new) {
      std::vector<RankShard>& shards = result_.shards.emplace_back();
      for (const int64_t width : widths) {
        const int64_t begin = shards.empty() ? 0 : shards.back().end;
        shards.push_back({begin, begin + width, blocks[0] / unit});
      }
    }
    return Placement::in_blocks(slices[0].dim(), blocks, entry->second);
  }

  /// Whether the op only moves, renames or casts the elements of its first argument.
  bool passes_on_sums(const pb::Op& op) const {
    return (has_trait(op, ir::kReshape) || has_trait(op, ir::kTranspose) ||
            has_trait(op, ir::kCopy) || op.type() == "aten::alias") &&
           op.writes().empty() && is_floating(graph_[op.results(0)]);
  }

  bool is_plain_addition(const pb::Op& op) const {
    if (op.type() != "aten::add.Tensor" || !is_literal(op.arguments(2), 1)) return false;
    const pb::Variable& sum = graph_[op.results(0)];
    // The terms will be added in another order, which must not change the layout of the result.
    return std::ranges::all_of(std::array{0, 1}, [&](int i) {
      if (!op.arguments(i).has_variable()) return false;
      const pb::Variable& term = graph_[op.arguments(i)];
      return is_floating(term) && term.dtype() == sum.dtype() && have_equal_sizes(term, sum) &&
             example_strides(term) == example_strides(sum) && !graph_.is_written(op.arguments(i));
    });
  }

  /// Finds the values whose only use is an addition, perhaps after some views and casts.
  void find_summed_later() {
    is_summed_later_.resize(graph_.variables().size());
    for (int i = graph_.size() - 1; i >= 0; --i) {
      const pb::Op& op = graph_.op(i);
      if (!is_plain_addition(op) &&
          !(passes_on_sums(op) && is_summed_later_[op.results(0).variable()]))
        continue;
      for (const int input : inputs_of(op)) {
        const int producer = graph_.producer(input);
        is_summed_later_[input] = graph_.use_count(input) == 1 && !graph_.is_written(input) &&
                                  producer >= 0 && graph_.op(producer).role() == op.role();
      }
    }
  }

  /// Records what the ranks hold after the op.
  void settle(OpPlacements planned) {
    for (const int output : outputs_of(op())) {
      Placement& held = held_[output] =
          planned.outputs.contains(output) ? planned.outputs[output] : Placement();
      const bool is_converted =
          !held.is_replicated() &&
          (must_be_whole(output) || graph_.last_use(output) == graph_.size() ||
           (held.is_partial() && !is_summed_later_[output]));
      if (is_converted) held = {};
      // A view of a gathered copy would miss a later write, or keep one from its base.
      if (graph_[output].storage() != output && !graph_.is_unchanged_from(op_, output) &&
          !held.is_sharded() && std::ranges::any_of(inputs_of(op()), [&](int input) {
            return is_sharded(input) && graph_[input].storage() == graph_[output].storage();
          })) {
        whole_storages_.insert(graph_[output].storage());
      }
    }
    for (const int input : op().blocks().empty() ? std::vector<int>() : inputs_of(op())) {
      if (is_sharded(input) && graph_.is_written(input))
        whole_storages_.insert(graph_[input].storage());
    }
    if (planned.form == Form::kLookup && !planned.inputs.empty())
      tables_[op().arguments(1).variable()].push_back(planned.inputs[0].placement);
    if (op().type() == "aten::slice.Tensor" && !planned.inputs.empty()) {
      const Placement& before = planned.inputs[0].placement;
      const auto is_known = [&](const Placement& known) {
        return known.has_layout_of(before) && known.origin == before.origin;
      };
      if (std::ranges::none_of(sliced_, is_known)) sliced_.push_back(before);
    }
    result_.ops.push_back(std::move(planned));
  }

  OpPlacements choose() {
    const auto is_whole_view = [&](int output) {
      return graph_[output].storage() != output && must_be_whole(output);
    };
    if (std::ranges::any_of(outputs_of(op()), is_whole_view)) return {};
    if (const Choice planned = keep_partial()) return *planned;
    if (const Choice planned = look_up_backward()) return *planned;
    if (std::ranges::none_of(inputs_of(op()), [&](int input) { return is_sharded(input); }))
      return {};
    if (const Choice planned = loss()) return *planned;
    if (!analysis_.axes[op_]) return {};
    if (op().type() == ir::kSizeOp || axes().kind == Kind::kFactory) return without_values();
    for (const Operand* lead : leads()) {
      const Placement& placement = held_[lead->variable];
      const Choice planned =
          lead->labels[placement.dim] < 0 ? rearrange(placement) : follow(*lead, placement);
      if (planned) return *planned;
    }
    return {};
  }

  /// Returns the sharded inputs that the op could follow. The largest would cost most to gather.
  std::vector<const Operand*> leads() const {
    const bool is_led = std::ranges::any_of(axes().inputs, &Operand::leads);
    std::vector<const Operand*> sharded;
    for (const Operand& input : axes().inputs) {
      if (is_sharded(input.variable) && input.leads == is_led) sharded.push_back(&input);
    }
    std::ranges::stable_sort(sharded, std::greater(), [&](const Operand* input) {
      return element_count(graph_[input->variable]);
    });
    return sharded;
  }

  Choice keep_partial() {
    std::vector<OpPlacements::Input> partials;
    for (int i = 0; i < std::min(op().arguments_size(), 2); ++i) {
      const ir::Var input = op().arguments(i);
      if (input >= 0 && held_[input].is_partial()) partials.push_back({i, -1, held_[input]});
    }
    if (partials.empty()) return {};
    const int output = op().results(0).variable();
    const auto has_term = [&](int i) {
      return has_replicated_term_.contains(op().arguments(i).variable());
    };
    if (passes_on_sums(op())) {
      if (has_term(0)) return {};
      return OpPlacements{Form::kPlain, partials, {{output, partial_sum()}}};
    }
    if (std::ranges::any_of(inputs_of(op()), [&](int input) { return is_sharded(input); }))
      return {};
    if (partials.size() == 1 || has_term(0) || has_term(1)) has_replicated_term_.insert(output);
    return OpPlacements{Form::kSumOfPartials, partials, {{output, partial_sum()}}};
  }

  /// The op reads only the sizes, dtype or device of its first argument.
  OpPlacements without_values() const {
    const ir::Var input = op().arguments(0);
    if (input < 0 || !is_sharded(input)) return {};
    const bool is_of_shard =
        op().type() == ir::kSizeOp && axes().inputs[0].labels[held_[input].dim] == kWhole;
    return {is_of_shard ? Form::kSize : Form::kPlain, {{0, -1, held_[input]}}};
  }

  /// Shards the op's dimensions that have the label of the lead's sharded one.
  Choice follow(const Operand& lead, const Placement& placement) const {
    const int label = lead.labels[placement.dim];
    const int64_t lead_size = graph_[lead.variable].sizes(placement.dim);
    if (!divides(placement, analysis_.alignment(op_))) return {};
    // Only attention has one label on dimensions of two sizes: its heads, and their groups.
    bool fits = true;
    const auto placement_for = [&](const Operand& operand) {
      const int dim = operand.dim_of(label);
      const int64_t size = graph_[operand.variable].sizes(dim);
      if (size == lead_size) return placement.on(dim);
      Placement grouped = Placement::in_blocks(dim, {size}, placement.origin);
      fits = fits && is_one_range(placement) && size > 0 && divides(grouped);
      return grouped;
    };

    OpPlacements planned;
    std::map<int, Placement> wanted;
    for (const Operand& input : axes().inputs) {
      if (input.dim_of(label) < 0) continue;
      planned.inputs.push_back({input.argument, input.item, placement_for(input)});
      wanted[input.variable] = planned.inputs.back().placement;
    }
    for (const int written : op().writes()) {
      if (!wanted.contains(written) || !is_same_split(wanted[written], held_[written])) return {};
    }
    const bool contracts =
        label == kContracted && (axes().kind == Kind::kMatmul || axes().kind == Kind::kEmbedding);
    for (const Operand& output : axes().outputs) {
      if (output.dim_of(label) >= 0) {
        planned.outputs[output.variable] = placement_for(output);
      } else if (contracts || std::ranges::count(output.sums, label) > 0) {
        planned.outputs[output.variable] = partial_sum();
        fits = fits && is_floating(graph_[output.variable]);
      } else if (op().type() != "aten::convolution_backward") {
        return {};
      }
    }
    if (ir::is_random(op()) && has_trait(op(), ir::kElementwise)) planned.form = Form::kWholeDraw;
    if (contracts && axes().kind == Kind::kEmbedding) {
      planned.form = Form::kLookup;
      fits = fits && is_one_range(placement);
    } else if (contracts && axes().inputs.size() > 2) {
      planned.form = Form::kBiasAfterSum;
      planned.outputs.clear();
      fits = fits && (has_trait(op(), ir::kConvolution) ||
                      (is_literal(op().arguments(3), 1) && is_literal(op().arguments(4), 1)));
    }
    return fits ? Choice(std::move(planned)) : std::nullopt;
  }

  /// Places an op that works along the sharded dimension.
  Choice rearrange(const Placement& placement) const {
    const std::string_view name = ir::base_name(op().type());
    if (name == "cat") return concatenate(placement);
    const int input = axes().inputs[0].variable;
    const int output = axes().outputs[0].variable;
    OpPlacements planned{Form::kPlain, {{0, -1, placement}}};
    std::vector<std::optional<Placement>> results;
    if (axes().kind == Kind::kView) {
      results.push_back(after_view(placement, graph_.shape(input), graph_.shape(output)));
    } else if (axes().kind == Kind::kSlice) {
      for (const ir::Range& range : ranges_taken(op(), axes(), graph_.variables()))
        results.push_back(after_slice(placement, range));
    } else if (name == "slice_backward") {
      planned.form = Form::kSliceBackward;
      results.push_back(before_slice(placement));
    } else if (name == "sum" && is_floating(graph_[output])) {
      results.emplace_back(partial_sum());
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i] || !divides(*results[i])) return {};
      planned.outputs[axes().outputs[i].variable] = *results[i];
    }
    return results.empty() ? std::nullopt : Choice(std::move(planned));
  }

  /// The blocks of the inputs become those of the result, as in the gradient of a fused matmul.
  Choice concatenate(const Placement& lead) const {
    OpPlacements planned;
    std::vector<int64_t> blocks;
    for (const Operand& input : axes().inputs) {
      const ir::SymSize size = graph_.shape(input.variable)[lead.dim];
      Placement part = held_[input.variable];
      if (!part.is_sharded() || part.dim != lead.dim || part.origin != lead.origin)
        part = Placement::in_blocks(lead.dim, {size.factor}, lead.origin);
      if (!size.is_static() || size.factor == 0 || !divides(part)) return {};
      for (int64_t done = 0; done < size.factor; done += part.period())
        blocks.insert(blocks.end(), part.blocks.begin(), part.blocks.end());
      planned.inputs.push_back({input.argument, input.item, part});
    }
    planned.outputs[axes().outputs[0].variable] =
        Placement::in_blocks(lead.dim, blocks, lead.origin);
    return planned;
  }

  /// Returns the placement of a tensor that the forward pass has sliced as this op undoes it.
  std::optional<Placement> before_slice(const Placement& placement) const {
    const ir::SymSize size = graph_.shape(op().results(0))[placement.dim];
    const pb::Value& start = op().arguments(3);
    if (!size.is_static() || !start.has_integer() || !is_literal(op().arguments(5), 1)) return {};
    const int64_t begin = first_index(start.integer(), size.factor);
    const int64_t length = graph_[op().arguments(0)].sizes(placement.dim);
    for (const Placement& before : sliced_) {
      if (before.repeats * ir::SymSize{before.period()} != size) continue;
      const std::optional<Placement> after = after_slice(before, {begin, begin + length});
      if (after && is_same_split(*after, placement)) return before;
    }
    return {};
  }

  /// A rank computes the gradient of only the rows that it has looked up.
  Choice look_up_backward() {
    // The last argument scales each row by its frequency.
    if (op().type() != "aten::embedding_dense_backward" || op().arguments(4).boolean()) return {};
    const int output = op().results(0).variable();
    for (const Placement& table : tables_[op().arguments(1).variable()]) {
      if (table.period() == graph_[output].sizes(0))
        return OpPlacements{Form::kLookup, {}, {{output, table}}};
    }
    return {};
  }

  /// Places the ops of a cross-entropy whose classes are sharded.
  Choice loss() const {
    const std::string_view name = ir::base_name(op().type());
    const bool is_softmax = name == "_log_softmax" || name == "_log_softmax_backward_data";
    const bool is_forward = name == "_log_softmax" || has_trait(op(), ir::kNllLoss);
    if (!is_softmax && !is_forward && name != "nll_loss_backward" && name != "nll_loss2d_backward")
      return {};
    const int argument = is_forward ? 0 : 1;
    const ir::Var scores = op().arguments(argument);
    const Placement& placement = held_[scores];
    const int dims = graph_[scores].sizes_size();
    if (!placement.is_sharded() || !op().writes().empty()) return {};
    if (is_softmax ? placement.dim != (op().arguments(argument + 1).integer() + dims) % dims
                   : placement.dim != 1 || !is_one_range(placement)) {
      return {};
    }
    OpPlacements planned{Form::kLoss, {{argument, -1, placement}}};
    if (is_softmax && !is_forward) planned.inputs.push_back({0, -1, placement});
    if (is_softmax || !is_forward) planned.outputs[op().results(0).variable()] = placement;
    return planned;
  }

  /// Whether each rank gets a whole multiple of `alignment` of every block.
  bool divides(const Placement& placement, int64_t alignment = 1) const {
    return std::ranges::all_of(placement.blocks, [&](int64_t block) {
      return block % (result_.shards[placement.origin][0].units * alignment) == 0;
    });
  }

  bool is_sharded(int variable) const { return held_[variable].is_sharded(); }
  bool must_be_whole(int variable) const {
    return whole_storages_.contains(graph_[variable].storage());
  }
  const pb::Op& op() const { return graph_.op(op_); }
  const Axes& axes() const { return *analysis_.axes[op_]; }

  const Analysis& analysis_;
  const ir::Graph& graph_ = analysis_.graph;
  StepPlacements result_;
  std::vector<Placement>& held_ = result_.held;
  std::vector<Placement> of_state_;
  /// The index in `shards` of each ratio among the ranks' shards.
  std::map<std::vector<int64_t>, int> origins_;
  /// Every temporary on these is replicated, so that views and writes in place work as captured.
  std::set<int> whole_storages_;
  /// For each variable, whether its all-reduce can wait, and perhaps serve other terms too.
  std::vector<bool> is_summed_later_;
  std::set<int> has_replicated_term_;
  /// The placements of the tensors that have been sliced, and by their ids those of the tables that
  /// have been looked up. A backward op makes its gradient alike.
  std::vector<Placement> sliced_;
  std::map<int, std::vector<Placement>> tables_;
  int op_ = 0;
};

}  // namespace

bool is_same_split(const Placement& one, const Placement& other) {
  return one.is_sharded() && other.is_sharded() && one.dim == other.dim &&
         one.blocks == other.blocks && one.origin == other.origin;
}

StepPlacements place_step(const Analysis& analysis, const StateSlices& slices) {
  return StepPlacer(analysis, slices).run();
}

}  // namespace tugline::sharding
