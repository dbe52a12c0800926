#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <gmock/gmock.h>

#include <condition_variable>
#include <future>
#include <list>
#include <map>
#include <mutex>

#include "runtime/collective/channel_group.h"
#include "runtime/collective/group_ranks.h"
#include "runtime/collective/nccl.h"
#include "runtime/collective/thread_group.h"
#include "runtime/device/probe.h"
#include "runtime/transport/identity.h"
#include "runtime/transport/peer_connector.h"

namespace tugline {
namespace {

class Noticeboard final : public Rendezvous {
 public:
  void publish(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    notes_[key] = value;
    changed_.notify_all();
  }

  std::string await(const std::string& key) override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return notes_.contains(key); });
    return notes_[key];
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> notes_;
};

/// Where the ranks are, with a letter for the host of each. Without letters they are a thread
/// group.
struct GroupLayout {
  const char* name;
  std::string hosts;
  bool tls = false;
  bool spins = false;
};

void PrintTo(const GroupLayout& layout, std::ostream* out) {  // NOLINT: GoogleTest's name.
  *out << layout.name;
}

struct GroupEnd {
  std::unique_ptr<Communicator> group;
  Links links = {};
};
using GroupEnds = std::vector<GroupEnd>;

constexpr std::chrono::seconds kGroupTimeout{1};

/// Over real handshakes, memory files and loopback sockets.
GroupEnds connect_channel_group(const GroupLayout& layout) {
  std::list<PeerConnector> connectors;
  pb::Connect plan;
  for (const char host : layout.hosts) {
    pb::Join& node = *plan.add_nodes() = this_node("");
    node.set_network(std::string(1, host));
    connectors.emplace_back(HandshakeOptions{"s", layout.tls}).listen({"127.0.0.1"}, "127.0.0.1");
    connectors.back().advertise(node);
  }
  plan.set_replicas(plan.nodes_size());
  plan.set_timeout_seconds(kGroupTimeout.count());
  std::vector<std::future<std::pair<Links, CollectiveTransport>>> connecting;
  for (PeerConnector& connector : connectors) {
    plan.set_rank(static_cast<int>(connecting.size()));
    connecting.push_back(std::async(std::launch::async, [&connector, plan] {
      return connector.connect(plan, collective_peers(plan), Doorbell(), {false});
    }));
  }
  GroupEnds ends;
  for (auto& rank : connecting) {
    auto [links, transport] = rank.get();
    ends.push_back(
        {make_channel_group(transport, group_ranks(plan, DeviceMesh::Axis::kReplica), layout.spins),
         std::move(links)});
  }
  return ends;
}

/// Each rank is a thread.
void on_each_rank(const GroupEnds& ends, const std::function<void(Communicator&)>& work) {
  std::vector<std::future<void>> ranks;
  ranks.reserve(ends.size());
  for (const auto& end : ends)
    ranks.push_back(std::async(std::launch::async, [&] { work(*end.group); }));
  for (auto& rank : ranks) rank.get();
}

/// Their sums round, and in another way in each order.
at::Tensor awkward_numbers(int64_t count, int rank, at::ScalarType dtype = at::kFloat) {
  const at::Tensor wave = at::arange(count, at::kDouble).add(rank).sin();
  return wave.mul(100.0 / (1 + rank * rank)).to(dtype);
}

class Group : public testing::TestWithParam<GroupLayout> {
 protected:
  static void on_three_ranks(const std::function<void(Communicator&)>& work) {
    GroupEnds ends;
    if (!GetParam().hosts.empty()) ends = connect_channel_group(GetParam());
    for (int rank = 0; ends.size() < 3; ++rank)
      ends.push_back({join_thread_group("test", rank, 3)});
    on_each_rank(ends, work);
  }
};

/// What only channels do.
class ChannelsGroup : public Group {};

const std::vector<GroupLayout> kChannelLayouts{{"Memory", "aaa"},
                                               {"Tcp", "abc"},
                                               {"Tls", "abc", true},
                                               {"MixedAndSpinning", "aab", false, true}};

INSTANTIATE_TEST_SUITE_P(Threads, Group, testing::Values(GroupLayout{"Threads", ""}));
INSTANTIATE_TEST_SUITE_P(Channels, Group, testing::ValuesIn(kChannelLayouts));
INSTANTIATE_TEST_SUITE_P(Channels, ChannelsGroup, testing::ValuesIn(kChannelLayouts));

TEST_P(Group, AllReduceSumsEveryDtype) {
  on_three_ranks([](Communicator& group) {
    for (const auto dtype :
         {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf, at::kComplexFloat, at::kComplexDouble,
          at::kBool, at::kByte, at::kChar, at::kShort, at::kInt, at::kLong}) {
      for (const int64_t count : {5, 40'001}) {
        auto term = [&](int rank) { return at::arange(count).remainder(7).sub(rank).to(dtype); };
        const at::Tensor values = term(group.rank());
        group.all_reduce(values);
        EXPECT_TRUE(values.equal(term(0).add(term(1)).add(term(2)))) << dtype << count;
      }
    }
  });
}

TEST_P(Group, AllReduceSumsInRankOrderAtEverySize) {
  on_three_ranks([](Communicator& group) {
    // The last is far more than any channel holds, and all ranks send it at once.
    for (const int64_t count : {0, 1, 2, 8192, 8193, 98'305, 3'000'001}) {
      const at::Tensor base = awkward_numbers(std::min<int64_t>(count, 1009), 0);
      auto term = [&](int rank) {
        return base.div(1 + 2 * rank).repeat({count / 1009 + 1}).slice(0, 0, count);
      };
      const at::Tensor values = term(group.rank());
      group.all_reduce(values);
      EXPECT_TRUE(values.equal(term(0).add(term(1)).add(term(2)))) << count;
    }
  });
}

TEST(ChannelGroup, NarrowFloatsAreRoundedOnce) {
  on_each_rank(connect_channel_group({"", "aaa"}), [](Communicator& group) {
    for (const auto dtype : {at::kBFloat16, at::kHalf}) {
      auto term = [&](int rank) { return awkward_numbers(5000, rank, dtype); };
      const at::Tensor values = term(group.rank());
      group.all_reduce(values);
      EXPECT_TRUE(values.equal(term(0).to(at::kFloat).add(term(1)).add(term(2)).to(dtype)));
    }
  });
}

TEST(ChannelGroup, ARankThatFlushesDenormalsGetsTheSameBits) {
  on_each_rank(connect_channel_group({"", "aa"}), [](Communicator& group) {
    const at::Tensor bits = at::full({4}, 3, at::kInt);
    at::globalContext().setFlushDenormal(group.rank() == 0);
    group.all_reduce(bits.view(at::kFloat));
    EXPECT_TRUE(bits.equal(at::full({4}, 6, at::kInt)));
  });
}

TEST(ChannelGroup, GroupsOfAnySizeSumAndBroadcastFromAnyRoot) {
  for (const char* hosts : {"a", "ab", "aabb", "aaabbbc"}) {
    on_each_rank(connect_channel_group({"", hosts}), [](Communicator& group) {
      for (int root = 0; root < group.size(); ++root) {
        const at::Tensor values = awkward_numbers(50'000, group.rank());
        group.broadcast(values, root);
        EXPECT_TRUE(values.equal(awkward_numbers(50'000, root)));
      }
      const at::Tensor values = awkward_numbers(200'003, group.rank());
      group.all_reduce(values);
      const at::Tensor sum = awkward_numbers(200'003, 0);
      for (int rank = 1; rank < group.size(); ++rank) sum.add_(awkward_numbers(200'003, rank));
      EXPECT_TRUE(values.equal(sum));
    });
  }
}

TEST_P(Group, AllRanksMaySendMoreAtOnceThanTheChannelsHold) {
  on_three_ranks([](Communicator& group) {
    constexpr int64_t kRow = 2'000'000;
    auto column = [](const at::Tensor& values) { return values.view({3, 1}).expand({3, kRow}); };
    const at::Tensor ranks = at::arange(3, at::kInt);
    EXPECT_TRUE(group.all_gather(at::full({kRow}, group.rank(), at::kInt)).equal(column(ranks)));
    const at::Tensor sent = column(ranks.add(10 * group.rank())).contiguous();
    EXPECT_TRUE(group.all_to_all(sent, {1, 1, 1}, {1, 1, 1})
                    .equal(column(ranks.mul(10).add(group.rank()))));
  });
}

TEST_P(Group, AllGatherStacksInRankOrder) {
  on_three_ranks([](Communicator& group) {
    const at::Tensor all = group.all_gather(at::arange(2).add(2 * group.rank()));
    EXPECT_TRUE(all.equal(at::arange(6).view({3, 2})));
  });
}

TEST_P(Group, AllToAllDeliversUnevenSplits) {
  on_three_ranks([](Communicator& group) {
    // Each rank sends r rows to rank r.
    const int64_t own = group.rank();
    const at::Tensor got = group.all_to_all(at::full({3, 2}, own), {0, 1, 2}, {own, own, own});
    EXPECT_TRUE(got.equal(at::arange(3).repeat_interleave(own * 2).view({own * 3, 2})));
  });
}

TEST_P(Group, ReduceScatterAddsInRankOrderAndRoundsAfterEachRank) {
  on_three_ranks([](Communicator& group) {
    // In bfloat16, 256 + 1 is 256, so another order or a single rounding would give 258.
    const auto options = at::dtype(at::kBFloat16);
    auto term = [&](int64_t size) {
      return at::full({size}, group.rank() == 0 ? 256 : 1, options);
    };
    const Communicator::Shards terms{{term(3), term(200'000)}, {}, {term(1)}};
    std::vector<at::Tensor> sums;
    for (const at::Tensor& own : terms[group.rank()]) sums.push_back(at::zeros_like(own));
    group.reduce_scatter(terms, sums);
    for (const at::Tensor& sum : sums) EXPECT_TRUE(sum.eq(256).all().item<bool>());
  });
}

TEST_P(Group, AllGatherInPlaceFillsEvenAndUnevenShards) {
  on_three_ranks([](Communicator& group) {
    for (const int64_t large : {4, 600'000}) {
      auto of = [&](int rank, int64_t size) {
        return at::full({size}, rank == group.rank() ? rank : -1);
      };
      const Communicator::Shards shards{{of(0, 1), of(0, large)}, {of(1, 4)}, {of(2, 5)}};
      group.all_gather_in_place(shards);
      for (int rank = 0; rank < 3; ++rank)
        EXPECT_TRUE(at::cat(shards[rank]).eq(rank).all().item<bool>());
    }
  });
}

TEST_P(Group, BroadcastGivesAllTheRootsValues) {
  on_three_ranks([](Communicator& group) {
    const at::Tensor values = at::full({4}, group.rank());
    group.broadcast(values, 2);
    EXPECT_TRUE(values.equal(at::full({4}, 2)));
  });
}

TEST_P(Group, SendsArriveInOrder) {
  on_three_ranks([](Communicator& group) {
    for (int i = 0; i < 3; ++i) {
      if (group.rank() == 0) group.send(at::full({4}, i), 2);
      if (group.rank() != 2) continue;
      const at::Tensor values = at::full({4}, -1);
      group.receive(values, 0);
      EXPECT_TRUE(values.equal(at::full({4}, i)));
    }
  });
}

TEST(ChannelGroup, APeerMayLeaveItsSocketFullForLongerThanTheTimeout) {
  on_each_rank(connect_channel_group({"", "ab"}), [](Communicator& group) {
    if (group.rank() == 1) std::this_thread::sleep_for(kGroupTimeout * 2.5);
    const at::Tensor values = at::full({8'000'000}, 1, at::kInt);
    group.all_reduce(values);
    EXPECT_TRUE(values.eq(2).all().item<bool>());
  });
}

TEST_P(ChannelsGroup, APeerThatIsGoneIsNamedToThoseThatReadAndThoseThatWrite) {
  GroupEnds ends = connect_channel_group(GetParam());
  GroupEnd last = std::move(ends.back());
  const auto leaving = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    last.group.reset();
  });
  ends.pop_back();
  on_each_rank(ends, [](Communicator& group) {
    const at::Tensor large = at::zeros({16'000'000});
    EXPECT_THAT([&] { group.rank() == 0 ? group.send(large, 2) : group.receive(large, 2); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("the connection to rank 2")));
  });
}

TEST_P(ChannelsGroup, RanksThatMakeDifferentCallsAllFail) {
  on_three_ranks([](Communicator& group) {
    EXPECT_THROW(group.all_reduce(at::zeros({group.rank() == 1 ? 100'000 : 4})), Error);
    EXPECT_THROW(group.all_gather(at::zeros({1})), Error);
  });
}

TEST(ChannelGroup, ACallThatMeetsAnotherNamesBoth) {
  const GroupEnds ends = connect_channel_group({"", "aa"});
  ends[1].group->send(at::zeros({1}, at::kLong), 0);
  EXPECT_THAT([&] { ends[0].group->all_reduce(at::zeros({2})); },
              testing::ThrowsMessage<Error>(
                  "rank 1 is at a send of 8 bytes of Long, and this rank at an all-reduce of 8 "
                  "bytes of Float"));
}

TEST(ChannelGroup, ALostLinkEndsTheWaitAndBlamesItsPeer) {
  GroupEnds ends = connect_channel_group({"", "ab"});
  ends[1].links.clear();
  EXPECT_THAT(
      [&] { ends[0].group->all_reduce(at::zeros({2})); },
      testing::ThrowsMessage<Error>(testing::ContainsRegex("^rank 1 .* is gone, as rank 0")));
}

TEST(GroupRanks, FollowTheLayout) {
  pb::Connect plan;
  for (int i = 0; i < 6; ++i) plan.add_nodes();
  plan.set_rank(3);
  EXPECT_THAT(collective_peers(plan), testing::IsEmpty());
  plan.set_replicas(3);
  plan.set_group_size(2);
  plan.set_workers(3);
  EXPECT_THAT(group_ranks(plan, DeviceMesh::Axis::kReplica), testing::ElementsAre(1, 3, 5));
  EXPECT_THAT(group_ranks(plan, DeviceMesh::Axis::kTensor), testing::ElementsAre(2, 3));
  EXPECT_THAT(collective_peers(plan), testing::ElementsAre(1, 2, 5));
  plan.set_rank(2);
  EXPECT_THAT(worker_ranks(plan), testing::ElementsAre(0, 1, 2));
}

TEST_P(Group, AnInterruptEndsAWaitForSilentPeers) {
  on_three_ranks([](Communicator& group) {
    if (group.rank() != 0) return;
    auto waiting = std::async(std::launch::async, [&] { group.all_reduce(at::full({4}, 1)); });
    EXPECT_EQ(waiting.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
    group.interrupt();
    EXPECT_ANY_THROW(waiting.get());
  });
}

/// Each rank is a thread with a GPU of its own.
class OnGpus : public testing::Test {
 protected:
  using Work = std::function<void(DeviceCommunicator&, const at::TensorOptions&)>;

  static void on_ranks(int size, const Work& work) {
    if (const auto obstacle = GpuProbe::take().obstacle(size - 1)) GTEST_SKIP() << *obstacle;
    Noticeboard board;
    std::vector<std::future<void>> ranks(size);
    for (int rank = 0; rank < size; ++rank) {
      ranks[rank] = std::async(std::launch::async, [&, rank] {
        const auto group = connect_nccl(board, 0, rank, size, rank);
        group->wait();
        work(*group, at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(rank)));
        group->close();
      });
    }
    for (auto& rank : ranks) rank.get();
  }

  /// Nothing waits for the group, so only the events put the copies back after its kernels.
  static void collectives(DeviceCommunicator& group, const at::TensorOptions& gpu) {
    const int64_t own = group.rank();
    const int64_t size = group.size();
    for (const auto dtype : {at::kFloat, at::kLong, at::kBFloat16, at::kHalf, at::kComplexFloat}) {
      const at::Tensor values = at::full({1 << 22}, own + 1, gpu.dtype(dtype));
      group.all_reduce(values);
      EXPECT_TRUE(values.cpu().equal(at::full({1 << 22}, size * (size + 1) / 2, dtype))) << dtype;
    }
    const at::Tensor all = group.all_gather(at::arange(2).add(2 * own).to(gpu.device()));
    EXPECT_TRUE(all.cpu().equal(at::arange(2 * size).view({size, 2})));
    const std::vector<int64_t> ones(size, 1);
    const at::Tensor turned = group.all_to_all(all, ones, ones);
    EXPECT_TRUE(turned.cpu().equal(at::arange(2).add(2 * own).expand({size, 2})));
    group.broadcast(turned, 0);
    EXPECT_TRUE(turned.cpu().equal(at::arange(2).expand({size, 2})));
  }
};

TEST_F(OnGpus, CollectivesOfOneRankKeepItsValues) { on_ranks(1, collectives); }

TEST_F(OnGpus, CollectivesOfTwoRanksFollowTheCallersStream) { on_ranks(2, collectives); }

TEST_F(OnGpus, ATensorMayBeDroppedAsSoonAsItIsSent) {
  on_ranks(2, [](DeviceCommunicator& group, const at::TensorOptions& gpu) {
    for (int i = 0; i < 4; ++i) {
      const at::Tensor values = at::full({1 << 24}, group.rank() == 0 ? i : -1, gpu);
      group.rank() == 0 ? group.send(values, 1) : group.receive(values, 0);
      if (group.rank() == 0) continue;
      EXPECT_TRUE(values.cpu().equal(at::full({1 << 24}, i)));
    }
  });
}

}  // namespace
}  // namespace tugline
