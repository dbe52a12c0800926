#include "runtime/rpc/relay.h"

#include <ATen/ops/scalar_tensor.h>
#include <gmock/gmock.h>

#include <map>

#include "runtime/schedule/deadlock.h"
#include "runtime/schedule/launch_order.h"
#include "runtime/schedule/pipeline_graph.h"
#include "runtime/schedule/replica_graph.h"
#include "runtime/tensor/bundle.h"

namespace tugline {
namespace {

/// Each three ranks get a run whose step is the first one's number, and that number as a tensor.
RankCommands runs_in_threes(int ranks) {
  RankCommands commands;
  for (int rank = 0; rank < ranks; rank += 3) {
    commands.push_back(
        {rank, {}, make_bundle({at::scalar_tensor(rank)}), std::min(3, ranks - rank)});
    commands.back().command.mutable_run()->set_step(rank);
  }
  return commands;
}

/// Plays a subtree's part in a round, in which only the odd ranks return a tensor.
RankResult play_relay(const RelayMessage& message, int ranks, std::map<int, int>& visits) {
  const RelayParts parts = split_relay(message);
  const int rank = message.rank;
  ++visits[rank];
  EXPECT_EQ(parts.own.command.round_id(), 7);
  EXPECT_EQ(parts.own.command.run().step(), rank / 3 * 3);
  EXPECT_EQ(parts.own.bundle->tensors.size(), 1);
  EXPECT_EQ(parts.own.bundle->tensors.at(0).item<int>(), rank / 3 * 3);
  EXPECT_EQ(neighbours_in_tree(rank, ranks).size(), parts.children.size() + (rank > 0 ? 1 : 0));
  EXPECT_LE(parts.children.size(), kFanOut);

  ResultMerger merger(7, parts);
  for (const RelayMessage& child : parts.children) {
    const RankResult below = play_relay(child, ranks, visits);
    EXPECT_FALSE(merger.add(below));
    EXPECT_FALSE(merger.add(below)) << "a result that comes twice counts once";
  }
  RankResult own{{}, rank % 2 == 1 ? make_bundle({at::scalar_tensor(-rank)}) : nullptr};
  own.result.set_rank(rank);
  return merger.add(own).value();
}

TEST(Relay, TakesEachRankItsCommandOnceAndBringsBackItsResult) {
  for (const int ranks : {1, 2, 5, 6, 22, 1024}) {
    ASSERT_TRUE(is_relayed(runs_in_threes(ranks), ranks));
    std::map<int, int> visits;
    const auto results =
        unmerge(play_relay(relay_of(runs_in_threes(ranks), ranks, 7), ranks, visits));
    EXPECT_THAT(visits, testing::AllOf(testing::SizeIs(ranks),
                                       testing::Each(testing::Pair(testing::_, 1))));
    EXPECT_EQ(results.size(), ranks / 2);
    for (const auto& [result, bundle] : results)
      EXPECT_EQ(bundle->tensors.at(0).item<int>(), -result.rank());
  }
}

TEST(Relay, RefusesAMessageThatLacksTensors) {
  RelayMessage message = relay_of(runs_in_threes(6), 6, 7);
  message.bundle->tensors.pop_back();
  EXPECT_ANY_THROW(split_relay(message));
}

TEST(Relay, NoRankOfALargeMeshHasAnEdgeForEachReplica) {
  for (const int replicas : {2, 7, 64}) {
    const DeviceMesh mesh{.replicas = replicas, .stages = 2, .tensor = 2};
    const pb::TaskGraph pipeline = pipeline_graph(Layout::of(pb::ONE_F_ONE_B, 2, 2), 2, {});
    const pb::TaskGraph graph = checked_graph(replica_graph(pipeline, mesh), mesh.ranks());
    std::map<int64_t, int> rank_of;
    for (const pb::Task& task : graph.tasks()) rank_of[task.id()] = task.rank();
    std::vector<int> edges(mesh.ranks());
    for (const auto& [source, target] : crossing_edges(graph)) {
      ++edges[rank_of[source]];
      ++edges[rank_of[target]];
    }
    // Each of two trees gives a rank a parent and children, and its pipeline gives it four edges.
    EXPECT_LE(std::ranges::max(edges), 2 * (1 + kFanOut) + 4);
  }
}

}  // namespace
}  // namespace tugline
