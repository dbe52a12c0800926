#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <gtest/gtest.h>

#include <condition_variable>
#include <future>
#include <map>
#include <mutex>

#include "runtime/collective/gloo.h"
#include "runtime/collective/nccl.h"
#include "runtime/collective/thread_group.h"
#include "runtime/device/survey.h"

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

/// Each rank is a thread. The parameter chooses Gloo, with real sockets on loopback.
class Group : public testing::TestWithParam<bool> {
 protected:
  static void on_three_ranks(const std::function<void(Communicator&)>& work,
                             std::chrono::seconds patience = std::chrono::seconds(30)) {
    constexpr int kRanks = 3;
    Noticeboard board;
    std::array<std::unique_ptr<Communicator>, kRanks> ends;
    std::array<std::future<void>, kRanks> ranks;
    for (int rank = 0; rank < kRanks; ++rank) {
      ranks.at(rank) = std::async(std::launch::async, [&, rank] {
        ends.at(rank) = GetParam() ? connect_gloo(board, rank, kRanks, "127.0.0.1", patience)
                                   : join_thread_group("test", rank, kRanks);
        work(*ends.at(rank));
      });
    }
    for (auto& rank : ranks) rank.get();
  }
};

INSTANTIATE_TEST_SUITE_P(ThreadsAndGloo, Group, testing::Bool());

TEST_P(Group, AllReduceSumsEveryKindOfGradient) {
  on_three_ranks([](Communicator& group) {
    for (const auto dtype :
         {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf, at::kComplexFloat}) {
      const at::Tensor values = at::full({5}, group.rank() + 1, dtype);
      group.all_reduce(values);
      EXPECT_TRUE(values.equal(at::full({5}, 6, dtype))) << dtype;
    }
  });
}

TEST_P(Group, AllGatherStacksInRankOrder) {
  on_three_ranks([](Communicator& group) {
    const at::Tensor all = group.all_gather(at::arange(2).add(2 * group.rank()));
    EXPECT_TRUE(all.equal(at::arange(6).view({3, 2})));
  });
}

TEST_P(Group, AllToAllDeliversUnevenShares) {
  on_three_ranks([](Communicator& group) {
    // Each rank sends r rows to rank r.
    const int64_t own = group.rank();
    const at::Tensor got = group.all_to_all(at::full({3, 2}, own), {0, 1, 2}, {own, own, own});
    EXPECT_TRUE(got.equal(at::arange(3).repeat_interleave(own * 2).view({own * 3, 2})));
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

TEST_P(Group, WaitsForAPeerLongerThanItWouldToConnect) {
  const std::chrono::seconds patience(2);
  on_three_ranks(
      [&](Communicator& group) {
        if (group.rank() == 1) std::this_thread::sleep_for(patience * 1.25);
        const at::Tensor values = at::full({4}, 1);
        if (group.rank() == 1) group.send(values, 0);
        if (group.rank() == 0) group.receive(values, 1);
        group.all_reduce(values);
        EXPECT_TRUE(values.equal(at::full({4}, 3)));
      },
      patience);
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
    if (const auto obstacle = GpuSurvey::take().obstacle(size - 1)) GTEST_SKIP() << *obstacle;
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
