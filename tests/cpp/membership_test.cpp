#include "runtime/rank/membership.h"

#include <gmock/gmock.h>

#include "runtime/base/error.h"
#include "runtime/rank/rank_assignment.h"

namespace tugline {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

pb::Join node_on(const std::string& host, const std::string& address = "",
                 std::initializer_list<int> cores = {}) {
  pb::Join node;
  node.set_host(host);
  node.set_kernel(host);
  node.set_address(address);
  node.mutable_cores()->Add(cores.begin(), cores.end());
  return node;
}

TEST(Membership, GivesPlacesUntilItIsFullAndAgainOnceOneIsLeft) {
  Membership membership(2, std::chrono::seconds(1));
  EXPECT_EQ(membership.join({}), 0);
  EXPECT_EQ(membership.missing(), 1);
  EXPECT_EQ(membership.join({}), 1);
  EXPECT_THAT([&] { membership.join({}); }, ThrowsMessage<Error>(HasSubstr("2 ranks are taken")));
  membership.leave(1);
  EXPECT_EQ(membership.join({}), 1);
}

TEST(Membership, ClosesUpOverThePlacesThatNobodyHasTaken) {
  Membership membership(4, std::chrono::seconds(1));
  for (const char* host : {"a", "b", "c"}) membership.join(node_on(host));
  membership.leave(1);
  EXPECT_THAT(membership.finalize_ranks(), ElementsAre(0, 2));
  EXPECT_EQ(membership.missing(), 0);
  EXPECT_EQ(membership.nodes().back().host(), "c");
}

TEST(Membership, NamesTheNodeThatIsSilentForTheTimeout) {
  Membership membership(3, 8 * kHeartbeatInterval);
  for (int rank = 0; rank < 3; ++rank) membership.join(node_on("barge"));
  for (int tick = 1; tick < 8; ++tick) {
    ASSERT_FALSE(membership.tick());
    membership.record_heartbeat(1);
  }
  const auto failure = membership.tick();
  ASSERT_TRUE(failure);
  EXPECT_EQ(failure->rank(), 2);
  EXPECT_EQ(failure->host(), "barge");
  EXPECT_TRUE(failure->fatal());
}

TEST(RankAssignment, TheNodesOfAHostAreNeighboursWhoeverComesFirst) {
  const std::vector nodes{node_on("a"), node_on("c", "10.0.0.10"), node_on("b", "10.0.0.9"),
                          node_on("c", "10.0.0.10"), node_on("a", "127.0.0.1")};
  EXPECT_THAT(assign_ranks(nodes), ElementsAre(0, 4, 2, 1, 3));
}

TEST(RankAssignment, ALaunchersRoundRobinIsRegrouped) {
  std::vector nodes{node_on("a"), node_on("b"), node_on("a"), node_on("b")};
  for (int rank = 1; rank < 4; ++rank) nodes[rank].set_launcher_rank(rank);
  EXPECT_THAT(assign_ranks(nodes), ElementsAre(0, 2, 1, 3));
}

TEST(RankAssignment, NodesShareOutOnlyTheCoresThatTheyHaveInCommon) {
  const std::vector nodes{node_on("a", "", {0, 1, 2, 3}), node_on("a", "", {0, 1, 2, 3}),
                          node_on("a", "", {4, 5, 6}), node_on("b", "", {0, 1, 2, 3})};
  std::vector<int> threads(nodes.size());
  for (int rank = 0; rank < 4; ++rank) threads[rank] = connect_plan(nodes, rank, 0).threads();
  EXPECT_THAT(threads, ElementsAre(2, 2, 3, 4));
  EXPECT_FALSE(connect_plan(nodes, 0, 3).spin());
}

/// On a host of 64 cores.
pb::Join node_under(std::initializer_list<std::pair<uint64_t, double>> quotas,
                    const std::string& host = "a") {
  pb::Join node = node_on(host);
  for (int core = 0; core < 64; ++core) node.add_cores(core);
  for (const auto& [cgroup, cpus] : quotas) (*node.mutable_cpu_quotas())[cgroup] = cpus;
  return node;
}

std::vector<int> threads_of(const std::vector<pb::Join>& nodes) {
  std::vector<int> threads(nodes.size());
  for (int rank = 0; rank < std::ssize(nodes); ++rank)
    threads[rank] = connect_plan(nodes, rank, 0).threads();
  return threads;
}

TEST(RankAssignment, NodesShareOutEachQuotaThatTheyHaveInCommon) {
  const pb::Join pod = node_under({{1, 4}});
  EXPECT_THAT(threads_of({pod, pod}), ElementsAre(2, 2));
  EXPECT_THAT(threads_of({pod, node_under({{2, 4}})}), ElementsAre(4, 4));
  EXPECT_THAT(threads_of({pod, node_under({{1, 4}}, "b")}), ElementsAre(4, 4));
  EXPECT_THAT(threads_of({node_under({{1, 12}, {2, 8}}), node_under({{1, 12}, {3, 2.5}})}),
              ElementsAre(6, 2));
  EXPECT_THAT(threads_of({node_under({{1, 0.5}}), node_under({{2, 100}})}), ElementsAre(1, 32));
}

TEST(RankAssignment, OmpNumThreadsBoundsEachProcessButNotAChosenCount) {
  pb::Join node = node_under({});
  node.set_max_threads(6);
  EXPECT_THAT(threads_of({node, node, node_under({})}), ElementsAre(6, 6, 21));
  EXPECT_EQ(default_threads({node, node}, {0, 0, 0, 1}, 0), 2);
  EXPECT_EQ(connect_plan({node}, 0, 9).threads(), 9);
}

TEST(RankAssignment, UnderAQuotaANodeSpinsOnlyWithACpuToSpare) {
  const pb::Join pod = node_under({{1, 4}});
  EXPECT_FALSE(connect_plan({pod, pod}, 0, 0).spin());
  EXPECT_TRUE(connect_plan({pod, pod}, 0, 1).spin());
  const pb::Join pinned = node_under({{1, 64}});
  EXPECT_TRUE(connect_plan({pinned, pinned}, 0, 0).spin());
}

}  // namespace
}  // namespace tugline
