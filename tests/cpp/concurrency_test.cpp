// Our queues, each under several threads at once. `./dev tsan` watches these.

#include <ATen/ops/full.h>
#include <gtest/gtest.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <semaphore>
#include <thread>

#include "runtime/base/error.h"
#include "runtime/base/flight_recorder.h"
#include "runtime/collective/bucket_queue.h"
#include "runtime/collective/collective_thread.h"
#include "runtime/collective/thread_group.h"
#include "runtime/serving/scheduler.h"
#include "runtime/transport/memory_link.h"
#include "runtime/transport/payload_pool.h"

namespace tugline {
namespace {

void on_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::future<void>> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.push_back(std::async(std::launch::async, work, i));
  for (auto& thread : threads) thread.get();
}

template <class Item>
class HandOver {
 public:
  void put(Item item) {
    const std::scoped_lock lock(mutex_);
    items_.push_back(std::move(item));
    changed_.notify_one();
  }

  Item take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !items_.empty(); });
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Item> items_;
};

// Both ends use one address here. TSan cannot relate the two mappings that a link has of a queue.
TEST(Concurrently, AShmQueueKeepsEveryByteWhileBothEndsSleepOnDoorbells) {
  constexpr size_t kCapacity = 32768;
  std::string sent(40 * kCapacity, '\0');
  for (size_t i = 0; i < sent.size(); ++i) sent[i] = static_cast<char>(i % 251);
  alignas(ShmQueue::kCacheLine) std::array<std::byte, ShmQueue::bytes_for(kCapacity)> memory{};
  const ShmQueue queue(memory);
  const Doorbell has_room;
  const Doorbell has_bytes;
  const std::jthread writer([&] {
    for (auto rest = std::as_bytes(std::span(sent)); !rest.empty();) {
      has_room.sleep_unless([&] { return queue.has_room(); });
      rest = rest.subspan(queue.write(rest.first(std::min(rest.size(), 1 + rest.size() % 5000))));
      has_bytes.ring();
    }
  });
  std::string received(sent.size(), '\0');
  for (auto rest = std::as_writable_bytes(std::span(received)); !rest.empty();) {
    has_bytes.sleep_unless([&] { return queue.has_bytes(); });
    rest = rest.subspan(queue.read(rest));
    has_room.ring();
  }
  EXPECT_TRUE(received == sent);
}

TEST(Concurrently, ADoorbellLosesNoRingOfManyThreads) {
  constexpr int kRingers = 3;
  constexpr int kRings = 2000;
  const Doorbell bell;
  std::atomic<int> published = 0;
  int seen = 0;
  on_threads(kRingers + 1, [&](int thread) {
    for (int i = 0; thread > 0 && i < kRings; ++i) {
      ++published;
      bell.ring();
    }
    for (; thread == 0 && seen < kRingers * kRings; seen = published)
      bell.sleep_unless([&] { return published != seen; });
  });
  EXPECT_EQ(seen, kRingers * kRings);
}

TEST(Concurrently, ALinksBlocksAreLetGoOnAThirdThread) {
  constexpr int kBundles = 500;
  auto second = [](const FileDescriptor& file) { return FileDescriptor(dup(file.get())); };
  const FileDescriptor forth = MemoryLink::make_outbox();
  const FileDescriptor back = MemoryLink::make_outbox();
  const Doorbell senders_bell;
  const Doorbell receivers_bell;
  MemoryLink sender(second(forth), second(back), second(receivers_bell.file()));
  MemoryLink receiver(second(back), second(forth), second(senders_bell.file()));
  std::counting_semaphore<> credits(4);
  HandOver<BundlePtr> arrived;
  on_threads(3, [&](int thread) {
    for (int i = 0; i < kBundles; ++i) {
      pb::Envelope envelope;
      BundlePtr bundle;
      if (thread == 0) {
        credits.acquire();
        const TensorBundle sent{{at::full({1000}, i, at::kInt)}};
        sender.send(envelope, &sent, i % 7 == 0);
      } else if (thread == 1) {
        while (!receiver.receive(envelope, bundle))
          receivers_bell.sleep_unless([&] { return receiver.needs_service(); });
        arrived.put(std::move(bundle));
      } else {
        bundle = arrived.take();
        credits.release();
        EXPECT_EQ(std::count(bundle->tensors[0].const_data_ptr<int>(),
                             bundle->tensors[0].const_data_ptr<int>() + 1000, i),
                  1000);
      }
    }
  });
}

TEST(Concurrently, APayloadBufferHasOneHolderAtATime) {
  constexpr int kBytes = 512;
  PayloadPool pool;
  HandOver<std::pair<std::shared_ptr<std::byte>, std::byte>> filled;
  on_threads(4, [&](int thread) {
    for (int i = 0; i < 1000; ++i) {
      const auto mark = static_cast<std::byte>(4 * i + thread);
      auto buffer = pool.take(kBytes, false);
      std::fill_n(buffer.get(), kBytes, mark);
      filled.put({std::move(buffer), mark});
      const auto [other, its_mark] = filled.take();
      EXPECT_EQ(std::count(other.get(), other.get() + kBytes, its_mark), kBytes);
    }
  });
}

TEST(Concurrently, AThreadGroupStaysInStep) {
  on_threads(3, [](int rank) {
    const auto group = join_thread_group("in step", rank, 3);
    for (int i = 0; i < 200; ++i) {
      const at::Tensor values = at::full({9}, i + rank, at::kFloat);
      group->all_reduce(values);
      EXPECT_TRUE(values.equal(at::full({9}, 3 * i + 3, at::kFloat)));
      values.fill_(rank);
      group->broadcast(values, i % 3);
      EXPECT_TRUE(group->all_gather(values).equal(at::full({3, 9}, i % 3, at::kFloat)));
    }
  });
}

/// Task 0 has two buckets, of the gradients "0" and "1", and of "2". Replica r has row r of each.
pb::RankProgram three_gradients() {
  pb::RankProgram program;
  pb::Reduction::Buckets& planned = (*program.mutable_reduction()->mutable_of_tasks())[0];
  for (int i = 0; i < 3; ++i) {
    pb::Variable& gradient = *program.add_variables();
    gradient.set_name(cat(i));
    gradient.set_dtype("float32");
    for (const int size : {2, 8}) gradient.add_sizes(size);
    if (i != 1) planned.add_buckets()->set_kind(pb::Bucket::REDUCE_SCATTER);
    planned.mutable_buckets(i / 2)->add_variables(i);
    pb::Bucket::Rows& rows = *planned.mutable_buckets(i / 2)->add_rows();
    for (const int bound : {0, 1, 2}) rows.add_bounds(bound);
  }
  return program;
}

TEST(Concurrently, BucketsAreSummedBesideThePassesAndOutliveFailedRuns) {
  on_threads(2, [](int rank) {
    State state;
    const std::atomic<bool> stop = false;
    const auto group = join_thread_group("buckets", rank, 2);
    BucketQueue queue(
        *group,
        std::make_unique<CollectiveThread>(*group, stop, std::chrono::seconds(1), pb::Failure()),
        c10::kCPU);
    queue.plan(three_gradients(), state);
    queue.set_order({{0, true, false}, {1, true, true}});
    for (int attempt = 1; attempt <= 200; ++attempt) {
      const bool fails = attempt % 5 == 0;
      for (int i = 0; i < 3; ++i) state[cat(i)] = at::full({1, 8}, 0, at::kFloat);
      queue.begin(attempt);
      queue.begin_firing();
      for (int i = 0; i < (fails ? 1 + rank : 3); ++i)
        queue.reduce_scatter(cat(i), at::full({2, 8}, attempt * i + rank, at::kFloat));
      if (fails) {
        queue.abandon(attempt);
        queue.skip_all();
        continue;
      }
      queue.end_firing();
      queue.begin_firing();
      for (int i = 0; i < 3; ++i)
        EXPECT_TRUE(state[cat(i)].equal(at::full({1, 8}, 2 * attempt * i + 1, at::kFloat)));
    }
  });
}

TEST(Concurrently, ASchedulerGivesEachCallerItsOwnResultWhileOthersCancel) {
  pb::ExportedModel model;
  model.add_inputs()->set_name("x");
  model.mutable_inputs(0)->set_dtype("int64");
  model.add_outputs()->set_name("y");
  model.add_variants();
  HandOver<int> admitted;
  Scheduler scheduler(model, {.max_running = 3, .stages = 2, .max_batch_tokens = 8}, 1,
                      [&](int scope) { admitted.put(scope); });
  scheduler.start();
  // The graph gives back what it is fed.
  const std::jthread graph([&] {
    for (int scope = admitted.take(); scope >= 0; scope = admitted.take()) {
      for (auto batch = scheduler.next_batch(scope, std::nullopt); batch;)
        batch = scheduler.next_batch(scope, batch);
      scheduler.release_scope(scope);
    }
  });
  pb::ServingRequest request;
  request.set_run(true);
  on_threads(4, [&](int caller) {
    for (int i = 0; i < 300; ++i) {
      const BundlePtr inputs = make_bundle({at::full({}, 4 * i + caller, at::kLong)});
      inputs->metas.emplace_back().set_name("x");
      const auto handle = scheduler.submit(request, inputs);
      if (i % 3 == 0) continue;
      Progress progress;
      while (!progress.message.is_done())
        progress = handle->wait_for(std::chrono::seconds(1)).value_or(Progress());
      EXPECT_EQ(progress.tensors->tensors.at(0).item<int64_t>(), 4 * i + caller);
    }
  });
  EXPECT_TRUE(scheduler.await_idle(std::chrono::seconds(30)));
  admitted.put(-1);
}

TEST(Concurrently, TheFlightRecorderKeepsItsLatestLinesWhole) {
  on_threads(3, [](int thread) {
    for (int i = 0; i < 500; ++i) {
      flight_recorder::add(cat("thread ", thread, " says ", i, "\n"));
      flight_recorder::begin_step(6);
      flight_recorder::begin_task("forward.1", 2);
      EXPECT_NE(flight_recorder::dump().find(" says "), std::string::npos);
    }
  });
  const std::string told = flight_recorder::dump();
  EXPECT_TRUE(
      told.ends_with(" says 499\n  had begun step 7, and was running forward.1 on micro-batch 2"))
      << told;
  EXPECT_LT(told.size(), 500);
}

}  // namespace
}  // namespace tugline
