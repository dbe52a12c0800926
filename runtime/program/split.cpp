#include <algorithm>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/ir/graph.h"
#include "runtime/program/program.h"

namespace tugline {
namespace {

/// Where each part begins, and where the last ends.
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
  const std::vector<int64_t> cuts =
      boundaries(std::move(op_indices), program.description().ops_size());
  SplitProgram split;
  std::vector<std::vector<int>> outputs(cuts.size() - 1);
  std::map<int, size_t> last_writers;
  for (size_t i = 0; i < outputs.size(); ++i) {
    std::vector<int> ops(cuts[i + 1] - cuts[i]);
    std::iota(ops.begin(), ops.end(), cuts[i]);
    const pb::Program& part = split.parts.emplace_back(program.select(ops)).description();
    const ir::Graph graph(part);
    const std::vector<int> reads = graph.live_ins();
    const std::vector<int> writes = graph.definitions();
    split.inputs.push_back(program.names_of(reads));
    for (const int input : reads) {
      // Only the first reader adds the variable to its writer's outputs.
      if (const auto writer = last_writers.extract(input))
        outputs[writer.mapped()].push_back(input);
    }
    for (const int written : writes) last_writers[written] = i;
    if (i + 1 == outputs.size()) outputs[i] = writes;
  }
  for (const std::vector<int>& indices : outputs)
    split.outputs.push_back(program.names_of(indices));
  return split;
}

}  // namespace tugline
