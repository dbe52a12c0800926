// Runs NcclGroup on the CPU, over a fake NCCL that moves no data and holds it to the rules
// for non-blocking communicators. This tests its threads and its shutdown, and nothing of a GPU.

#include <atomic>
#include <cstdlib>
#include <future>
#include <utility>
#include <vector>

#include "runtime/base/text.h"
#include "tests/cuda/nccl/cases.h"

struct ncclComm {
  std::atomic<int> callers = 0;
  /// The polls until the work in the background is done.
  std::atomic<int> pending = 0;
  std::atomic<bool> has_silent_peer = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::atomic<bool> is_finalized = false;
  std::atomic<bool> is_aborted = false;
  std::atomic<bool> is_destroyed = false;
  /// An abort lasts until this one is aborted too, as if its kernel were stuck on the same device.
  ncclComm* waits_for = nullptr;
  std::string calls;
};

namespace {

ncclComm* next_communicator = nullptr;
std::atomic<cudaError_t> stream_state = cudaSuccess;
int loaded_version = NCCL_VERSION(2, 27, 0);
thread_local int group_depth = 0;
thread_local ncclComm* grouped = nullptr;

void rule(bool holds, const char* broken) {
  if (holds) return;
  std::fprintf(stderr, "FAILED a rule of NCCL: %s\n", broken);
  std::abort();
}

void enter(ncclComm* comm) {
  rule(comm != nullptr && !comm->is_aborted && !comm->is_destroyed, "a call after the end");
  rule(++comm->callers == 1, "two threads are in one communicator");
  std::this_thread::yield();
  --comm->callers;
}

ncclResult_t begin_work(ncclComm* comm) {
  comm->pending = 3;
  return ncclInProgress;
}

ncclResult_t operation(ncclComm* comm, const std::string& call) {
  enter(comm);
  rule(comm->pending == 0 && !comm->is_finalized, "a call before the last one was through");
  comm->calls += call + "; ";
  grouped = comm;
  return ncclSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are NCCL's and CUDA's.
cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t) { return stream_state; }
const char* cudaGetErrorString(cudaError_t) { return "a fault"; }
const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "peer gone" : "bad argument";
}
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclGetUniqueId(ncclUniqueId*) { return ncclSuccess; }
ncclResult_t ncclGetVersion(int* version) {
  *version = loaded_version;
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int, ncclUniqueId, int,
                                    ncclConfig_t* config) {
  rule(config->blocking == 0, "only a non-blocking communicator can be aborted safely");
  *comm = next_communicator;
  return *comm == nullptr ? ncclInvalidArgument : begin_work(*comm);
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  enter(comm);
  if (comm->pending > 0 && !comm->has_silent_peer) --comm->pending;
  *state = comm->error != ncclSuccess || comm->pending == 0 ? comm->error.load() : ncclInProgress;
  return ncclSuccess;
}
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  operation(comm, "finalize");
  grouped = nullptr;
  comm->is_finalized = true;
  return begin_work(comm);
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  enter(comm);
  rule(comm->is_finalized && comm->pending == 0, "a destroy that may block");
  comm->is_destroyed = true;
  return ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  enter(comm);
  comm->is_aborted = true;
  while (comm->waits_for != nullptr && !comm->waits_for->is_aborted) std::this_thread::yield();
  return ncclSuccess;
}
ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  rule(--group_depth == 0, "a group was left open");
  ncclComm* comm = std::exchange(grouped, nullptr);
  return comm == nullptr ? ncclSuccess : begin_work(comm);
}
ncclResult_t ncclAllReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t comm,
                           cudaStream_t) {
  return operation(comm, "reduce");
}
ncclResult_t ncclAllGather(const void*, void*, size_t, ncclDataType_t, ncclComm_t comm,
                           cudaStream_t) {
  return operation(comm, "gather");
}
ncclResult_t ncclBroadcast(const void*, void*, size_t, ncclDataType_t, int root, ncclComm_t comm,
                           cudaStream_t) {
  return root < 0 ? ncclInvalidArgument : operation(comm, "broadcast");
}
ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t, int peer, ncclComm_t comm,
                      cudaStream_t) {
  const std::string text(static_cast<const char*>(data), count);
  return operation(comm, tugline::cat(text, " to ", peer));
}
ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t, int peer, ncclComm_t comm,
                      cudaStream_t) {
  const std::string text(static_cast<const char*>(data), count);
  return operation(comm, tugline::cat(text, " from ", peer));
}
// NOLINTEND(readability-identifier-naming)

namespace tugline {
namespace {

NcclGroup first_of_three(ncclComm* comm) {
  next_communicator = comm;
  stream_state = cudaSuccess;
  return {ncclUniqueId{}, 0, 3, nullptr};
}

void calls_in_order() {
  ncclComm comm;
  NcclGroup group = first_of_three(&comm);
  std::string output = "xyz";
  group.all_to_all("abc", std::vector<size_t>{1, 0, 2}, output.data(),
                   std::vector<size_t>{1, 2, 0});
  expect(comm.pending == 0, "it returned before its kernel was launched");
  stream_state = cudaErrorNotReady;
  group.send("d", 1, 1);
  stream_state = cudaSuccess;
  expect_failure("has no peer 0", [&] { group.send("d", 1, 0); });
  group.close();
  expect(comm.calls == "a to 0; x from 0; yz from 1; bc to 2; d to 1; finalize; ", comm.calls);
  expect(comm.is_destroyed, "it was not destroyed");
  expect_failure("it is closed", [&] { group.wait(); });
}

void abort_at_any_moment() {
  for (int round = 0; round < 60; ++round) {
    ncclComm comm;
    comm.has_silent_peer = round % 3 == 0;
    {
      NcclGroup group = first_of_three(&comm);
      auto caller = std::async(std::launch::async, [&] {
        while (true) group.all_reduce(nullptr, 0, ncclFloat32);
      });
      std::this_thread::sleep_for(std::chrono::microseconds(20 * round));
      group.abort();
      expect_failure("interrupted", [&] { caller.get(); });
    }
    expect(comm.is_aborted, "it was not aborted");
  }
}

void lost_peer() {
  ncclComm comm;
  NcclGroup group = first_of_three(&comm);
  group.all_gather(nullptr, nullptr, 0);
  comm.error = ncclRemoteError;
  while (!comm.is_aborted) std::this_thread::yield();
  group.abort();
  expect_failure("peer gone", [&] { group.wait(); });
}

void failed_calls() {
  NcclGroup unborn = first_of_three(nullptr);
  expect_failure("connecting failed: bad argument", [&] { unborn.wait(); });
  ncclComm comm;
  NcclGroup group = first_of_three(&comm);
  expect_failure("a broadcast failed", [&] { group.broadcast(nullptr, 0, -1); });
  expect(group_depth == 0, "the group was left open");
  expect_failure("a broadcast failed", [&] { group.send("a", 1, 1); });
  ncclComm other;
  NcclGroup faulty = first_of_three(&other);
  stream_state = cudaErrorIllegalAddress;
  expect_failure("its stream failed", [&] { faulty.wait(); });
}

void aborts_that_wait_for_each_other() {
  ncclComm one;
  ncclComm other;
  one.waits_for = &other;
  other.waits_for = &one;
  {
    NcclGroup first = first_of_three(&one);
    NcclGroup second = first_of_three(&other);
    first.abort();
    second.abort();
  }
  expect(one.is_aborted && other.is_aborted, "one was not aborted");
}

void old_library() {
  ncclComm comm;
  const int usual = std::exchange(loaded_version, NCCL_VERSION(2, 26, 6));
  expect_failure("2.27 or later, and the one that is loaded is 2.26",
                 [&] { first_of_three(&comm); });
  loaded_version = usual;
  expect(comm.pending == 0, "it began to connect");
}

}  // namespace
}  // namespace tugline

int main() {
  using namespace tugline;
  bool passed = run_case("calls wait for their launch, and not for the device", calls_in_order);
  passed &= run_case("an abort at any moment, also while connecting", abort_at_any_moment);
  passed &= run_case("a lost peer aborts the group while nobody calls", lost_peer);
  passed &= run_case("the first failure is the one that is told", failed_calls);
  passed &= run_case("groups abort side by side", aborts_that_wait_for_each_other);
  passed &= run_case("an NCCL that keeps its calls in the caller's thread is refused", old_library);
  return passed ? 0 : 1;
}
