#include "runtime/collective/thread_group.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "runtime/base/error.h"

namespace tugline {
namespace {

// Threads that work in step meet within this, and waking one takes as long.
constexpr std::chrono::microseconds kMeetingSpin{50};

class Meeting {
 public:
  /// What a rank shows the others between two barriers.
  struct Offer {
    at::Tensor tensor;
    std::vector<int64_t> rows_to;
  };

  explicit Meeting(int size) : offers(size) {}

  void barrier() {
    std::unique_lock lock(mutex_);
    const uint64_t round = rounds_;
    if (++arrived_ == offers.size()) {
      arrived_ = 0;
      ++rounds_;
      changed_.notify_all();
    }
    lock.unlock();
    const auto until = std::chrono::steady_clock::now() + kMeetingSpin;
    while (rounds_ == round && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    lock.lock();
    await(lock, [&] { return rounds_ != round; });
  }

  void leave_for(int from, int to, at::Tensor tensor) {
    const std::scoped_lock lock(mutex_);
    bundles_[{from, to}].push_back(std::move(tensor));
    changed_.notify_all();
  }

  at::Tensor collect(int from, int to) {
    std::unique_lock lock(mutex_);
    std::deque<at::Tensor>& waiting = bundles_[{from, to}];
    await(lock, [&] { return !waiting.empty(); });
    at::Tensor tensor = std::move(waiting.front());
    waiting.pop_front();
    return tensor;
  }

  void interrupt() {
    const std::scoped_lock lock(mutex_);
    is_interrupted_ = true;
    changed_.notify_all();
  }

  /// By rank.
  std::vector<Offer> offers;

 private:
  template <class Condition>
  void await(std::unique_lock<std::mutex>& lock, const Condition& holds) {
    changed_.wait(lock, [&] { return is_interrupted_ || holds(); });
    if (is_interrupted_) throw Error(pb::Failure::CANCELLED, "the group was interrupted");
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  size_t arrived_ = 0;
  std::atomic<uint64_t> rounds_ = 0;
  bool is_interrupted_ = false;
  std::map<std::pair<int, int>, std::deque<at::Tensor>> bundles_;
};

class ThreadGroup final : public Communicator {
 public:
  ThreadGroup(std::shared_ptr<Meeting> meeting, int rank)
      : meeting_(std::move(meeting)), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(meeting_->offers.size()); }

  void all_reduce(const at::Tensor& tensor) override {
    // Each rank sums one share, for all.
    const int64_t begin = tensor.numel() * rank_ / size();
    const int64_t end = tensor.numel() * (rank_ + 1) / size();
    meet({tensor.view(-1), {}}, [&](const Offers& offers) {
      const at::Tensor sum = offers[0].tensor.slice(0, begin, end);
      for (int peer = 1; peer < size(); ++peer) sum.add_(offers[peer].tensor.slice(0, begin, end));
      for (int peer = 1; peer < size(); ++peer) offers[peer].tensor.slice(0, begin, end).copy_(sum);
    });
  }

  at::Tensor all_gather(const at::Tensor& tensor) override {
    at::Tensor all;
    meet({tensor, {}}, [&](const Offers& offers) {
      std::vector<at::Tensor> tensors(offers.size());
      std::ranges::transform(offers, tensors.begin(), &Meeting::Offer::tensor);
      all = at::stack(tensors);
    });
    return all;
  }

  at::Tensor all_to_all(const at::Tensor& tensor, std::vector<int64_t> rows_to,
                        std::vector<int64_t> rows_from) override {
    std::vector<int64_t> sizes = tensor.sizes().vec();
    sizes.at(0) = std::reduce(rows_from.begin(), rows_from.end());
    at::Tensor received = at::empty(sizes, tensor.options());
    meet({tensor, std::move(rows_to)}, [&](const Offers& offers) {
      int64_t filled = 0;
      for (int peer = 0; peer < size(); filled += rows_from[peer++]) {
        const std::vector<int64_t>& shares = offers[peer].rows_to;
        const int64_t first = std::reduce(shares.begin(), shares.begin() + rank_);
        received.narrow(0, filled, rows_from[peer])
            .copy_(offers[peer].tensor.narrow(0, first, shares[rank_]));
      }
    });
    return received;
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    meet({tensor, {}}, [&](const Offers& offers) {
      if (rank_ != root) tensor.copy_(offers[root].tensor);
    });
  }

  void send(const at::Tensor& tensor, int peer) override {
    meeting_->leave_for(rank_, peer, tensor.clone());
  }
  void receive(const at::Tensor& tensor, int peer) override {
    tensor.copy_(meeting_->collect(peer, rank_));
  }
  void interrupt() override { meeting_->interrupt(); }

 private:
  using Offers = std::vector<Meeting::Offer>;

  template <class Work>
  void meet(Meeting::Offer offer, const Work& work) {
    meeting_->offers[rank_] = std::move(offer);
    meeting_->barrier();
    work(meeting_->offers);
    meeting_->barrier();
    meeting_->offers[rank_] = {};
  }

  std::shared_ptr<Meeting> meeting_;
  int rank_;
};

}  // namespace

std::unique_ptr<Communicator> join_thread_group(const std::string& name, int rank, int size) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<Meeting>> meetings;
  const std::scoped_lock lock(mutex);
  std::erase_if(meetings, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Meeting> meeting = meetings[name].lock();
  if (!meeting) meetings[name] = meeting = std::make_shared<Meeting>(size);
  return std::make_unique<ThreadGroup>(std::move(meeting), rank);
}

}  // namespace tugline
