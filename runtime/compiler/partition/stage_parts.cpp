#include "runtime/compiler/partition/stage_parts.h"

#include <algorithm>
#include <limits>
#include <map>

#include "runtime/ir/traits.h"

namespace tugline {
namespace {

/// The positions of the first and the last op that name a variable.
struct Lifetime {
  int first = std::numeric_limits<int>::max();
  int last = -1;
};

std::vector<Lifetime> lifetimes_of(const pb::Program& program) {
  std::vector<Lifetime> lifetimes(program.variables_size());
  for (const pb::Op& op : program.ops()) {
    for (const int variable : variables_of(op)) {
      auto& [first, last] = lifetimes[variable];
      first = std::min(first, op.position());
      last = std::max(last, op.position());
    }
  }
  return lifetimes;
}

/// For each tensor of the cache, the ops from its first reader to the maker of its successor.
std::vector<Lifetime> cache_spans(const pb::Program& program, int cached) {
  const std::vector<Lifetime> lifetimes = lifetimes_of(program);
  std::vector<Lifetime> spans;
  for (int left = cached; left > 0; --left) {
    const Lifetime& old = lifetimes[program.feeds(program.feeds_size() - left)];
    const int made = lifetimes[program.fetches(program.fetches_size() - left)].first;
    spans.push_back({std::min(old.first, made), std::max(old.last, made)});
  }
  return spans;
}

/// Gives the part just the variables that it names.
void take_variables(pb::RankProgram& part, const Variables& variables) {
  std::map<int, int> indices;
  std::map<int, int> storages;
  auto own_index = [&](int index) {
    const auto [entry, is_new] = indices.try_emplace(index, part.variables_size());
    if (is_new) {
      pb::Variable& variable = *part.add_variables() = variables[index];
      variable.set_storage(storages.try_emplace(variable.storage(), entry->second).first->second);
      variable.clear_parameter();
    }
    return entry->second;
  };
  for (int& feed : *part.mutable_feeds()) {
    feed = own_index(feed);
    part.mutable_variables(feed)->set_kind(pb::Variable::FEED);
  }
  for (pb::Op& op : *part.mutable_bodies(0)->mutable_ops()) renumber(op, own_index);
  for (int& fetch : *part.mutable_fetches()) fetch = own_index(fetch);
}

}  // namespace

Cuts chain_cuts(pb::Program program, const GrowingDims& growing_dims, int stages,
                Processor processor, Owners& owners) {
  std::vector<Lifetime> spans = cache_spans(program, growing_dims.size());
  program.mutable_feeds()->Truncate(program.feeds_size() - growing_dims.size());
  Cuts cuts = balanced_cuts(program, stages, owners, 1, processor);
  std::ranges::sort(spans, std::greater(), &Lifetime::first);
  for (const Lifetime& span : spans) {
    for (int& cut : cuts) cut = span.first < cut && cut <= span.last ? span.first : cut;
  }
  const std::vector<Lifetime> lifetimes = lifetimes_of(program);
  for (int i = 0; i < program.variables_size(); ++i) {
    if (is_persistent(program.variables(i)) && lifetimes[i].last >= 0)
      owners.try_emplace(program.variables(i).name(), stage_at(cuts, lifetimes[i].first));
  }
  return cuts;
}

std::vector<pb::StagePlan::Part> cut_into_parts(const pb::Program& program,
                                                const GrowingDims& growing_dims, const Cuts& cuts) {
  const int cached = growing_dims.size();
  const std::vector<int> inputs(program.feeds().begin(), program.feeds().end() - cached);
  const std::vector<int> outputs(program.fetches().begin(), program.fetches().end() - cached);
  std::vector<Lifetime> lifetimes = lifetimes_of(program);
  for (const int input : inputs) lifetimes[input].first = -1;
  for (const int output : outputs) lifetimes[output].last = std::numeric_limits<int>::max();

  std::vector<pb::StagePlan::Part> parts(cuts.size() + 1);
  auto program_of = [&](size_t stage) -> pb::RankProgram& {
    return *parts[stage].mutable_program();
  };
  for (size_t stage = 0; stage < parts.size(); ++stage) program_of(stage).add_bodies();
  for (const pb::Op& op : program.ops()) {
    const int stage = stage_at(cuts, op.position());
    *program_of(stage).mutable_bodies(0)->add_ops() = op;
    for (int earlier = 0; earlier < stage && has_trait(op, ir::kAddressesByOffset); ++earlier)
      parts[earlier].set_sends_whole_storages(true);
  }
  program_of(0).mutable_feeds()->Assign(inputs.begin(), inputs.end());
  program_of(cuts.size()).mutable_fetches()->Assign(outputs.begin(), outputs.end());
  for (int i = 0; i < program.variables_size(); ++i) {
    const pb::Variable& variable = program.variables(i);
    if (is_persistent(variable) || variable.kind() == pb::Variable::CONSTANT) continue;
    for (size_t cut = 0; cut < cuts.size(); ++cut) {
      if (lifetimes[i].first >= cuts[cut] || lifetimes[i].last < cuts[cut]) continue;
      program_of(cut).add_fetches(i);
      program_of(cut + 1).add_feeds(i);
    }
  }
  const std::vector<Lifetime> spans = cache_spans(program, cached);
  for (int i = 0; i < cached; ++i) {
    const int stage = stage_at(cuts, spans[i].first);
    program_of(stage).add_feeds(program.feeds(program.feeds_size() - cached + i));
    program_of(stage).add_fetches(program.fetches(program.fetches_size() - cached + i));
    parts[stage].add_growing_dims(growing_dims[i]);
  }
  for (pb::StagePlan::Part& part : parts) {
    *part.mutable_program()->mutable_extensions() = program.extensions();
    take_variables(*part.mutable_program(), program.variables());
  }
  return parts;
}

}  // namespace tugline
