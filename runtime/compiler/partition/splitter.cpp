#include "runtime/compiler/partition/splitter.h"

#include <algorithm>
#include <numeric>

namespace tugline {

Splitter::Splitter(const ir::Graph& graph, const std::vector<int>& segments, SplitPolicy policy)
    : bodies(policy.ranks.size()),
      graph_(graph),
      policy_(std::move(policy)),
      holders_(graph.variables().size(), -1),
      storages_(graph.variables().size()) {
  auto use_of = [&](int variable) -> StorageUse& { return storages_[graph[variable].storage()]; };
  for (const auto& [variable, segment] : policy_.entries) {
    holders_[variable] = segment;
    use_of(variable).segments.insert(segment);
  }
  for (int i = 0; i < graph.size(); ++i) {
    const pb::Op& op = *bodies[segments[i]].add_ops() = graph.op(i);
    for (const int variable : variables_of(op)) use_of(variable).segments.insert(segments[i]);
    for (const int written : op.writes())
      use_of(written).last_write = std::max(use_of(written).last_write, segments[i]);
  }
  for (int segment = 0; segment < std::ssize(bodies); ++segment) {
    const ir::Graph part(bodies[segment], graph.variables());
    for (const int variable : part.live_ins()) route(variable, segment);
    for (const int variable : part.definitions()) holders_[variable] = segment;
  }
}

void Splitter::route(int variable, int reader) {
  int from = holders_[variable];
  if (from < 0) return;
  const StorageUse& use = storage(variable);
  if (policy_.weights == SplitPolicy::Weights::kOneOwner) {
    if (graph_[variable].kind() == pb::Variable::GRADIENT) return;
    if (graph_[variable].kind() == pb::Variable::STATE && use.last_write < 0) {
      if (rank(reader) != rank(from)) broadcasts[variable].insert(reader);
      return;
    }
  }
  auto send = [&](int to) {
    if (rank(from) != rank(to)) transfers.push_back({variable, from, to});
  };
  for (const int end = relay_end(use, reader); from < end; ++from) send(from + 1);
  if (from < reader && delivered_.emplace(variable, from, rank(reader)).second) send(reader);
}

int Splitter::relay_end(const StorageUse& use, int reader) const {
  if (policy_.routing == SplitPolicy::Routing::kChain) return reader;
  auto is_elsewhere = [&](int segment) { return rank(segment) != rank(reader); };
  const bool relays = policy_.routing == SplitPolicy::Routing::kFollowWrites &&
                      std::ranges::any_of(use.segments, is_elsewhere);
  return relays ? std::min(reader, use.last_write) : 0;
}

Splitter::Channels Splitter::channels() const {
  Channels found;
  for (const auto& [variable, from, to] : transfers) found[{from, to}].insert(variable);
  return found;
}

std::vector<int> separate_ranks(size_t segments) {
  std::vector<int> ranks(segments);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

void add_channel(pb::Body& from, pb::Body& to, pb::Channel channel) {
  channel.set_peer(to.task());
  *from.add_sends() = channel;
  channel.set_peer(from.task());
  *to.add_receives() = std::move(channel);
}

}  // namespace tugline
