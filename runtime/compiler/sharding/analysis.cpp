#include "runtime/compiler/sharding/analysis.h"

#include <algorithm>

#include "runtime/base/text.h"
#include "runtime/compiler/sharding/shape_inference.h"
#include "runtime/tensor/dtype.h"

namespace tugline::sharding {
namespace {

/// How many numbers `poisson` draws for an element depends on its value.
bool can_shard_draw(const pb::Op& op) {
  return has_trait(op, ir::kGpuAttention) ||
         (has_trait(op, ir::kElementwise) && ir::base_name(op.type()) != "poisson");
}

}  // namespace

Analysis::Analysis(const pb::Program& program, int cache_size, Purpose purpose)
    : program(program), cache_size(cache_size), graph(program) {
  for (const pb::Op& op : graph.ops()) {
    const bool trains = purpose == Purpose::kTraining;
    std::optional<Axes>& rule =
        axes.emplace_back((trains ? training_axes_of : axes_of)(op, graph.variables()));
    // All ranks must draw the same numbers, and `rewrite` can scale only a view's size arguments.
    const bool has_sizes =
        rule && (rule->kind == Axes::Kind::kBatched || rule->kind == Axes::Kind::kRepeat);
    if ((ir::is_random(op) && !(trains && can_shard_draw(op))) || has_sizes) rule.reset();
  }
  infer_shapes(graph, axes);
}

std::optional<ShardSource> Analysis::source_of(int variable, ir::Placement placement) const {
  const auto cache_end = program.feeds().end();
  ShardSource source{variable, std::move(placement)};
  while (true) {
    // A batch norm keeps the statistics of each channel apart.
    const int writer = graph.last_write(source.root);
    const bool is_statistic = writer >= 0 && is_weight(variable) && axes[writer] &&
                              has_trait(graph.op(writer), ir::kBatchNorm);
    if ((writer >= 0 && !is_statistic) || whole_weights.contains(source.root)) return {};
    if (is_weight(source.root) || std::count(cache_end - cache_size, cache_end, source.root) > 0)
      break;
    const int producer = graph.producer(source.root);
    if (producer < 0 || !axes[producer] || axes[producer]->inputs.size() != 1) return {};
    const Axes& rule = *axes[producer];
    const Operand& input = rule.inputs[0];
    const auto output = std::ranges::find(rule.outputs, source.root, &Operand::variable);
    if (output == rule.outputs.end()) return {};
    const int label = output->labels[source.placement.dim];

    if (rule.kind == Axes::Kind::kSlice && label == kWhole && is_weight(input.variable)) {
      const auto ranges = ranges_taken(graph.op(producer), rule, program.variables());
      if (ranges.empty()) return {};
      source.offset = ranges[output - rule.outputs.begin()].first;
      source.root = input.variable;
      break;
    }
    source.links.push_back({producer, source.root, source.placement});
    if (rule.kind == Axes::Kind::kView) {
      const auto before =
          after_view(source.placement, graph.shape(source.root), graph.shape(input.variable));
      if (!before) return {};
      source.placement = *before;
    } else {
      if (label < 0 || input.dim_of(label) < 0) return {};
      source.placement.dim = input.dim_of(label);
    }
    source.root = input.variable;
  }
  if (!source.placement.repeats.is_static()) return {};
  // A weight's shard is contiguous, and the views that follow may rely on other strides.
  const auto is_view = [&](const ShardSource::Link& link) {
    return axes[link.op]->kind == Axes::Kind::kView &&
           graph.shape(link.result) != graph.shape(axes[link.op]->inputs[0].variable);
  };
  if (is_weight(source.root) && !is_contiguous(graph[source.root]) &&
      std::ranges::any_of(source.links, is_view)) {
    return {};
  }
  std::ranges::reverse(source.links);
  return source;
}

int64_t Analysis::width(int op, int label) const {
  const Operand& weight = axes[op]->inputs[axes[op]->kind == Axes::Kind::kEmbedding ? 0 : 1];
  return graph[weight.variable].sizes(weight.dim_of(label));
}

int64_t Analysis::alignment(int op) const {
  constexpr int64_t kRowBytes = 16;
  if (graph.op(op).type() != "aten::_grouped_mm") return 1;
  const std::string& dtype = graph[graph.op(op).arguments(0)].dtype();
  return kRowBytes / static_cast<int64_t>(c10::elementSize(parse_dtype(dtype)));
}

std::string Analysis::describe(int op) const {
  std::string_view name = ir::base_name(graph.op(op).type());
  for (const std::string_view prefix : {"native_", "_unsafe", "_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  const std::string& module = graph.op(op).module();
  return module.empty() ? std::string(name) : cat(name, " in '", module, "'");
}

}  // namespace tugline::sharding
