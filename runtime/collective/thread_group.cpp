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

// Threads in lockstep reach a barrier within this time, and waking a sleeping one takes as long.
constexpr std::chrono::microseconds kBarrierSpin{50};

class SharedState {
 public:
  /// A rank's input to a collective, which the others read between two barriers.
  struct Input {
    at::Tensor tensor;
    std::vector<int64_t> rows_to;
  };

  explicit SharedState(int size) : inputs(size) {}

  void barrier() {
    std::unique_lock lock(mutex_);
    const uint64_t round = rounds_;
    if (++arrived_ == inputs.size()) {
      arrived_ = 0;
      ++rounds_;
      changed_.notify_all();
    }
    lock.unlock();
    const auto until = std::chrono::steady_clock::now() + kBarrierSpin;
    while (rounds_ == round && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    lock.lock();
    await(lock, [&] { return rounds_ != round; });
  }

  void push(int from, int to, at::Tensor tensor) {
    const std::scoped_lock lock(mutex_);
    queues_[{from, to}].push_back(std::move(tensor));
    changed_.notify_all();
  }

  at::Tensor pop(int from, int to) {
    std::unique_lock lock(mutex_);
    std::deque<at::Tensor>& waiting = queues_[{from, to}];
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

  /// Indexed by rank.
  std::vector<Input> inputs;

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
  std::map<std::pair<int, int>, std::deque<at::Tensor>> queues_;
};

class ThreadGroup final : public Communicator {
 public:
  ThreadGroup(std::shared_ptr<SharedState> shared, int rank)
      : shared_(std::move(shared)), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(shared_->inputs.size()); }

  void all_reduce(const at::Tensor& tensor) override {
    // Each rank sums one shard, and writes the result to all ranks.
    const int64_t begin = tensor.numel() * rank_ / size();
    const int64_t end = tensor.numel() * (rank_ + 1) / size();
    run_collective({tensor.view(-1), {}}, [&](const Inputs& inputs) {
      const at::Tensor sum = inputs[0].tensor.slice(0, begin, end);
      for (int peer = 1; peer < size(); ++peer) sum.add_(inputs[peer].tensor.slice(0, begin, end));
      for (int peer = 1; peer < size(); ++peer) inputs[peer].tensor.slice(0, begin, end).copy_(sum);
    });
  }

  at::Tensor all_gather(const at::Tensor& tensor) override {
    at::Tensor all;
    run_collective({tensor, {}}, [&](const Inputs& inputs) {
      std::vector<at::Tensor> tensors(inputs.size());
      std::ranges::transform(inputs, tensors.begin(), &SharedState::Input::tensor);
      all = at::stack(tensors);
    });
    return all;
  }

  at::Tensor all_to_all(const at::Tensor& tensor, std::vector<int64_t> rows_to,
                        std::vector<int64_t> rows_from) override {
    std::vector<int64_t> sizes = tensor.sizes().vec();
    sizes.at(0) = std::reduce(rows_from.begin(), rows_from.end());
    at::Tensor received = at::empty(sizes, tensor.options());
    run_collective({tensor, std::move(rows_to)}, [&](const Inputs& inputs) {
      int64_t filled = 0;
      for (int peer = 0; peer < size(); filled += rows_from[peer++]) {
        const std::vector<int64_t>& splits = inputs[peer].rows_to;
        const int64_t first = std::reduce(splits.begin(), splits.begin() + rank_);
        received.narrow(0, filled, rows_from[peer])
            .copy_(inputs[peer].tensor.narrow(0, first, splits[rank_]));
      }
    });
    return received;
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    run_collective({tensor, {}}, [&](const Inputs& inputs) {
      if (rank_ != root) tensor.copy_(inputs[root].tensor);
    });
  }

  void send(const at::Tensor& tensor, int peer) override {
    shared_->push(rank_, peer, tensor.clone());
  }
  void receive(const at::Tensor& tensor, int peer) override {
    tensor.copy_(shared_->pop(peer, rank_));
  }
  void interrupt() override { shared_->interrupt(); }

 private:
  using Inputs = std::vector<SharedState::Input>;

  template <class Work>
  void run_collective(SharedState::Input input, const Work& work) {
    shared_->inputs[rank_] = std::move(input);
    shared_->barrier();
    work(shared_->inputs);
    shared_->barrier();
    shared_->inputs[rank_] = {};
  }

  std::shared_ptr<SharedState> shared_;
  int rank_;
};

}  // namespace

std::unique_ptr<Communicator> join_thread_group(const std::string& name, int rank, int size) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<SharedState>> groups;
  const std::scoped_lock lock(mutex);
  std::erase_if(groups, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<SharedState> shared = groups[name].lock();
  if (!shared) groups[name] = shared = std::make_shared<SharedState>(size);
  return std::make_unique<ThreadGroup>(std::move(shared), rank);
}

}  // namespace tugline
