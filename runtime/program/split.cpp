#include <algorithm>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/compiler/partition/splitter.h"
#include "runtime/program/program.h"

namespace tugline {
namespace {

/// Returns where each part begins, and where the last ends.
std::vector<int64_t> boundaries(std::vector<int64_t> cuts, int64_t ops) {
  if (cuts.empty()) throw Error(pb::Failure::CONFIG, "op_indices is empty");
  if (ops == 0) throw Error(pb::Failure::CONFIG, "the program has no ops to split");
  for (int64_t& cut : cuts) {
    if (cut < -ops || cut > ops) {
      throw Error(pb::Failure::CONFIG, "op index ", cut, " is outside a program of ", ops, " ops");
    }
    if (cut < 0) cut += ops;
  }
  if (cuts.front() != 0) cuts.insert(cuts.begin(), 0);
  if (cuts.back() != ops) cuts.push_back(ops);
  const auto fall = std::ranges::adjacent_find(cuts, std::greater_equal<>());
  if (fall != cuts.end()) {
    throw Error(pb::Failure::CONFIG, "op_indices must rise strictly, and ", fall[1], " follows ",
                fall[0]);
  }
  return cuts;
}

}  // namespace

SplitProgram split_program(const Program& program, std::vector<int64_t> op_indices) {
  const ir::Graph graph(program.description());
  const std::vector<int64_t> cuts = boundaries(std::move(op_indices), graph.size());
  SplitProgram split;
  std::vector<int> segments;
  for (size_t i = 0; i + 1 < cuts.size(); ++i) {
    std::vector<int> ops(cuts[i + 1] - cuts[i]);
    std::iota(ops.begin(), ops.end(), cuts[i]);
    segments.resize(cuts[i + 1], static_cast<int>(i));
    const ir::Graph part(split.parts.emplace_back(program.select(ops)).description());
    split.inputs.push_back(program.names_of(part.live_ins()));
  }
  const Splitter splitter(graph, segments, {.ranks = separate_ranks(split.parts.size())});
  std::vector<std::vector<int>> outputs(split.parts.size());
  for (const auto& [variable, from, to] : splitter.transfers) {
    if (std::ranges::count(outputs[from], variable) == 0) outputs[from].push_back(variable);
  }
  outputs.back() = ir::Graph(split.parts.back().description()).definitions();
  for (const std::vector<int>& indices : outputs)
    split.outputs.push_back(program.names_of(indices));
  return split;
}

}  // namespace tugline
