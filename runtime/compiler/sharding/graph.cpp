#include "runtime/compiler/sharding/graph.h"

#include <algorithm>

#include "runtime/base/text.h"

namespace tugline::sharding {

Graph::Graph(const pb::Program& program, int cache_size)
    : program(program),
      cache_size(cache_size),
      is_fed(program.variables_size()),
      leads_to_product(program.variables_size()),
      makers_(program.variables_size(), -1),
      cache_feeds_(program.feeds().end() - cache_size, program.feeds().end()) {
  for (const int feed : program.feeds()) is_fed[feed] = true;
  for (int i = 0; i < program.variables_size(); ++i) {
    if (is_weight(i)) weight_bytes += byte_count(variable(i));
  }
  for (int i = 0; i < program.ops_size(); ++i) {
    const pb::Op& op = program.ops(i);
    std::optional<Axes>& rule = axes.emplace_back(axes_of(op, program.variables()));
    // Ranks must draw the same numbers, and `rewrite` finds the sizes only among a view's
    // arguments.
    const bool has_sizes =
        rule && (rule->kind == Axes::Kind::kBatched || rule->kind == Axes::Kind::kRepeat);
    if (op.random_ordinal() != 0 || has_sizes) rule.reset();
    const bool reads_values = op.type() != "tugline::size" &&
                              std::ranges::any_of(inputs_of(op), [&](int v) { return is_fed[v]; });
    for (const int output : outputs_of(op)) {
      makers_[output] = i;
      is_fed[output] = reads_values;
    }
    for (const int written : op.writes()) {
      written_storages_.insert(variable(written).storage());
      if (reads_values) is_fed[written] = true;
    }
  }
  for (int i = program.ops_size() - 1; i >= 0; --i) {
    const pb::Op& op = program.ops(i);
    const auto leads = [&](int v) { return leads_to_product[v]; };
    if ((axes[i] && axes[i]->kind == Axes::Kind::kProduct) ||
        std::ranges::any_of(outputs_of(op), leads) || std::ranges::any_of(op.writes(), leads)) {
      for (const int input : inputs_of(op)) leads_to_product[input] = true;
    }
  }
  shapes = shapes_of(program, axes);
}

std::optional<Source> Graph::source_of(int index, Split split) const {
  Source source{index, std::move(split)};
  while (true) {
    if (written_storages_.contains(variable(source.root).storage())) return {};
    if (is_weight(source.root) || cache_feeds_.contains(source.root)) break;
    const int maker = makers_[source.root];
    if (maker < 0 || !axes[maker] || axes[maker]->inputs.size() != 1) return {};
    const Axes& rule = *axes[maker];
    const Operand& input = rule.inputs[0];
    const auto output = std::ranges::find(rule.outputs, source.root, &Operand::variable);
    if (output == rule.outputs.end()) return {};
    const int label = output->labels[source.split.dim];

    if (rule.kind == Axes::Kind::kCut && label == kWhole && is_weight(input.variable)) {
      const auto ranges = ranges_taken(program.ops(maker), rule, program.variables());
      if (ranges.empty()) return {};
      source.offset = ranges[output - rule.outputs.begin()].first;
      source.root = input.variable;
      break;
    }
    source.links.push_back({maker, source.root, source.split});
    if (rule.kind == Axes::Kind::kView) {
      const auto before = viewed(source.split, shapes[source.root], shapes[input.variable]);
      if (!before) return {};
      source.split = *before;
    } else {
      if (label < 0 || input.dim_of(label) < 0) return {};
      source.split.dim = input.dim_of(label);
    }
    source.root = input.variable;
  }
  if (!source.split.repeats.is_fixed()) return {};
  // A slice is contiguous, and the ops that follow may rely on another layout.
  const auto is_view = [&](const Source::Link& link) {
    return axes[link.op]->kind == Axes::Kind::kView &&
           shapes[link.result] != shapes[axes[link.op]->inputs[0].variable];
  };
  if (is_weight(source.root) && !is_contiguous(variable(source.root)) &&
      std::ranges::any_of(source.links, is_view)) {
    return {};
  }
  std::ranges::reverse(source.links);
  return source;
}

int64_t Graph::width(int op, int label) const {
  const Operand& weight = axes[op]->inputs[axes[op]->kind == Axes::Kind::kLookup ? 0 : 1];
  return variable(weight.variable).sizes(weight.dim_of(label));
}

std::string Graph::describe(int op) const {
  std::string_view name = plain_name(program.ops(op));
  for (const std::string_view prefix : {"native_", "_unsafe", "_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  const std::string& module = program.ops(op).module();
  return module.empty() ? std::string(name) : cat(name, " in '", module, "'");
}

}  // namespace tugline::sharding
