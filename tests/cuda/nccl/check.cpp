// Runs NcclGroup on this machine's GPUs, with a process for each. It prints a line for each case,
// and exits with 0 if all that ran passed, 1 if not, and 77 without a GPU. `--bench` times it.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <future>
#include <numeric>
#include <vector>

#include "tests/cuda/nccl/cases.h"

namespace tugline {
namespace {

constexpr int kSkipped = 77;
constexpr unsigned kSecondsForACase = 120;
// More than NCCL buffers, so that a send does wait for its receive.
constexpr size_t kLarge = size_t{16} << 20;

void must(cudaError_t status) { expect(status == cudaSuccess, cudaGetErrorString(status)); }

using Values = std::vector<int>;

/// In memory that all ranks share.
struct Board {
  ncclUniqueId id;
  std::atomic<bool> has_id;
};

/// One rank's process. Device memory lasts until it exits, because freeing would wait for kernels.
struct Rank {
  Rank(Board& board, int rank, int size) : rank(rank), size(size) {
    must(cudaSetDevice(rank));
    must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    if (rank == 0) {
      board.id = NcclGroup::new_id();
      board.has_id = true;
    }
    while (!board.has_id) std::this_thread::yield();
    id = board.id;
  }

  NcclGroup join() const { return {id, rank, size, stream}; }

  int* upload(const Values& values) const {
    void* data = nullptr;
    const size_t bytes = values.size() * sizeof(int);
    must(cudaMalloc(&data, bytes + 1));
    must(cudaMemcpyAsync(data, values.data(), bytes, cudaMemcpyHostToDevice, stream));
    must(cudaStreamSynchronize(stream));
    return static_cast<int*>(data);
  }

  int rank;
  int size;
  cudaStream_t stream = nullptr;
  ncclUniqueId id{};
};

void expect_values(NcclGroup& group, const int* data, const Values& expected) {
  group.wait();
  Values found(expected.size());
  must(cudaMemcpy(found.data(), data, found.size() * sizeof(int), cudaMemcpyDeviceToHost));
  expect(found == expected, "wrong values");
}

void collectives(const Rank& own) {
  int* sums = own.upload(Values(kLarge, own.rank + 1));
  int* one = own.upload({own.rank});
  int* all = own.upload(Values(own.size, -1));
  NcclGroup group = own.join();
  group.all_reduce(sums, kLarge, ncclInt32);
  group.all_gather(one, all, sizeof(int));
  group.broadcast(one, sizeof(int), own.size - 1);
  expect_values(group, sums, Values(kLarge, own.size * (own.size + 1) / 2));
  Values ranks(own.size);
  std::iota(ranks.begin(), ranks.end(), 0);
  expect_values(group, all, ranks);
  expect_values(group, one, {own.size - 1});
  group.close();
}

void uneven_all_to_all(const Rank& own) {
  auto count = [](int from, int to) { return static_cast<size_t>(from + 2 * to + 1) % 3; };
  Values sent;
  Values expected;
  std::vector<size_t> bytes_to;
  std::vector<size_t> bytes_from;
  for (int peer = 0; peer < own.size; ++peer) {
    sent.insert(sent.end(), count(own.rank, peer), 100 * own.rank + peer);
    expected.insert(expected.end(), count(peer, own.rank), 100 * peer + own.rank);
    bytes_to.push_back(count(own.rank, peer) * sizeof(int));
    bytes_from.push_back(count(peer, own.rank) * sizeof(int));
  }
  const int* input = own.upload(sent);
  int* output = own.upload(Values(expected.size(), -1));
  NcclGroup group = own.join();
  group.all_to_all(input, bytes_to, output, bytes_from);
  expect_values(group, output, expected);
  group.close();
}

void relay(const Rank& own) {
  int* first = own.upload(Values(kLarge, own.rank + 1));
  int* second = own.upload(Values(kLarge, -own.rank - 1));
  NcclGroup group = own.join();
  for (int* data : {first, second}) {
    if (own.rank > 0) group.receive(data, kLarge * sizeof(int), own.rank - 1);
    if (own.rank < own.size - 1) group.send(data, kLarge * sizeof(int), own.rank + 1);
  }
  expect_values(group, first, Values(kLarge, 1));
  expect_values(group, second, Values(kLarge, -1));
  group.close();
}

void replay(const Rank& own) {
  int* data = own.upload({1});
  NcclGroup group = own.join();
  group.all_reduce(data, 1, ncclInt32);
  group.wait();
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  must(cudaStreamBeginCapture(own.stream, cudaStreamCaptureModeGlobal));
  group.all_reduce(data, 1, ncclInt32);
  must(cudaStreamEndCapture(own.stream, &graph));
  must(cudaGraphInstantiateWithFlags(&runnable, graph, 0));
  for (int i = 0; i < 2; ++i) must(cudaGraphLaunch(runnable, own.stream));
  expect_values(group, data, {own.size * own.size * own.size});
  must(cudaGraphExecDestroy(runnable));
  must(cudaGraphDestroy(graph));
  group.close();
}

void expect_to_interrupt(NcclGroup& group) {
  auto waiting = std::async(std::launch::async, [&] { group.wait(); });
  const auto status = waiting.wait_for(std::chrono::milliseconds(300));
  group.abort();
  expect(status == std::future_status::timeout, "it did not wait");
  expect_failure("interrupted", [&] { waiting.get(); });
}

void abort_while_connecting(const Rank& own) {
  NcclGroup lonely(own.id, 0, 2, own.stream);
  expect_to_interrupt(lonely);
}

void abort_a_kernel(const Rank& own) {
  int* data = own.upload(Values(kLarge));
  {
    NcclGroup group = own.join();
    if (own.rank == 1) group.send(data, sizeof(int), 0);
    if (own.rank == 0) group.receive(data, sizeof(int), 1);
    group.wait();
    if (own.rank == 0) {
      group.receive(data, kLarge * sizeof(int), 1);
      expect_to_interrupt(group);
    } else {
      std::this_thread::sleep_for(std::chrono::seconds(3));
    }
  }
  must(cudaStreamSynchronize(own.stream));
}

void time_all_reduce(const Rank& own) {
  constexpr int kRounds = 50;
  int* data = own.upload(Values(kLarge));
  NcclGroup group = own.join();
  for (size_t count = 256; count <= kLarge; count *= 16) {
    group.all_reduce(data, count, ncclFloat32);
    group.wait();
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRounds; ++round) group.all_reduce(data, count, ncclFloat32);
    group.wait();
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    if (own.rank == 0)
      std::printf("  %zu bytes on %d GPUs: %.1f us\n", 4 * count, own.size, time.count() / kRounds);
  }
  group.close();
}

/// CUDA does not survive a fork, so this process never touches it.
pid_t in_child(const std::function<int()>& work) {
  std::fflush(stdout);
  const pid_t child = fork();
  expect(child >= 0, "fork failed");
  if (child > 0) return child;
  alarm(kSecondsForACase);
  int status = 1;
  try {
    status = work();
  } catch (const std::exception& error) {
    std::printf("  %s\n", error.what());
  }
  std::fflush(stdout);
  _exit(status);
}

int exit_code(pid_t child) {
  int status = 0;
  expect(waitpid(child, &status, 0) == child, "waitpid failed");
  expect(WIFEXITED(status), WTERMSIG(status) == SIGALRM ? "a rank hung" : "a rank crashed");
  return WEXITSTATUS(status);
}

int count_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  std::printf("no GPU: %s\n", cudaGetErrorString(status));
  return 0;
}

void on_ranks(int size, void (*work)(const Rank&)) {
  void* shared =
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  expect(shared != MAP_FAILED, "mmap failed");
  auto* board = new (shared) Board{};
  std::vector<pid_t> children(size);
  for (int rank = 0; rank < size; ++rank) {
    children[rank] = in_child([&] {
      work(Rank(*board, rank, size));
      return 0;
    });
  }
  int failures = 0;
  for (const pid_t child : children) failures += exit_code(child);
  expect(failures == 0, "a rank failed");
}

int run_cases(bool times) {
  const int gpus = exit_code(in_child(count_gpus));
  bool passed = true;
  auto run = [&](const char* name, int ranks, void (*work)(const Rank&)) {
    if (ranks <= gpus) {
      passed &= run_case(name, [&] { on_ranks(ranks, work); });
    } else {
      std::printf("SKIPPED %s: it needs %s\n", name, ranks == 1 ? "a GPU" : "two GPUs");
    }
  };
  if (times) {
    run("the time of an all-reduce", std::max(gpus, 2), time_all_reduce);
  } else {
    run("all-reduce, all-gather and broadcast", std::max(gpus, 1), collectives);
    run("all-to-all with uneven and empty shares", std::max(gpus, 1), uneven_all_to_all);
    run("an all-reduce replayed from a CUDA graph", std::max(gpus, 1), replay);
    run("an abort while a peer never connects", 1, abort_while_connecting);
    run("sends arrive in order", std::max(gpus, 2), relay);
    run("an abort ends a kernel that waits", 2, abort_a_kernel);
  }
  if (gpus == 0) return kSkipped;
  return passed ? 0 : 1;
}

}  // namespace
}  // namespace tugline

int main(int count, char** arguments) {
  try {
    return tugline::run_cases(count > 1 && std::string(arguments[1]) == "--bench");
  } catch (const std::exception& error) {
    std::printf("FAILED %s\n", error.what());
    return 1;
  }
}
