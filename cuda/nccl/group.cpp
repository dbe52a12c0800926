#include "cuda/nccl/group.h"

#include <chrono>
#include <cstdlib>
#include <utility>

#include "runtime/base/text.h"

namespace tugline {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{20};

/// A launch takes microseconds, and a peer may take minutes.
void poll_until(const std::function<bool()>& is_done) {
  const auto spin_deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
  while (!is_done()) {
    if (std::chrono::steady_clock::now() < spin_deadline) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
}

bool is_error(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

std::string describe(ncclResult_t result) {
  const std::string detail = ncclGetLastError(nullptr);
  return cat(ncclGetErrorString(result), detail.empty() ? "" : "; NCCL's last warning: ", detail);
}

/// Before 2.27, NCCL keeps a non-blocking call's state in the thread that made it. That thread may
/// then neither end nor begin on another group while this one connects.
void check_version() {
  int version = 0;
  if (is_error(ncclGetVersion(&version)) || version < NCCL_VERSION(2, 27, 0)) {
    throw NcclError(cat("several GPUs need NCCL 2.27 or later, and the one that is loaded is ",
                        version / 10000, ".", version / 100 % 100));
  }
}

}  // namespace

ncclUniqueId NcclGroup::new_id() {
  ncclUniqueId id;
  const ncclResult_t result = ncclGetUniqueId(&id);
  if (result != ncclSuccess) throw NcclError(cat("making an NCCL id failed: ", describe(result)));
  return id;
}

NcclGroup::NcclGroup(const ncclUniqueId& id, int rank, int size, cudaStream_t stream)
    : rank_(rank), size_(size), stream_(stream) {
  if (rank < 0 || rank >= size) throw NcclError(cat("a group of ", size, " has no rank ", rank));
  check_version();
  // The variable overrides the configuration.
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (blocking != nullptr && std::string(blocking) == "1")
    throw NcclError("unset NCCL_COMM_BLOCKING: a blocking communicator hangs when a node is lost");
  if (const cudaError_t status = cudaGetDevice(&device_); status != cudaSuccess)
    throw NcclError(cat("NCCL has no device: ", cudaGetErrorString(status)));

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  record_result("connecting", ncclCommInitRankConfig(&communicator_, size, id, rank, &config));
  watchdog_ = std::thread([this] { watch(); });
}

NcclGroup::~NcclGroup() {
  abort();
  watchdog_.join();
}

void NcclGroup::all_reduce(void* data, size_t count, ncclDataType_t type) {
  enqueue("an all-reduce", [&](ncclComm_t communicator) {
    return ncclAllReduce(data, data, count, type, ncclSum, communicator, stream_);
  });
}

void NcclGroup::all_gather(const void* own, void* all, size_t bytes) {
  enqueue("an all-gather", [&](ncclComm_t communicator) {
    return ncclAllGather(own, all, bytes, ncclUint8, communicator, stream_);
  });
}

void NcclGroup::all_to_all(const void* input, std::span<const size_t> bytes_to, void* output,
                           std::span<const size_t> bytes_from) {
  if (std::ssize(bytes_to) != size_ || std::ssize(bytes_from) != size_)
    throw NcclError(cat("an all-to-all needs two sizes for each of its ", size_, " ranks"));
  if (bytes_to[rank_] != bytes_from[rank_]) {
    throw NcclError(cat("rank ", rank_, " sends itself ", bytes_to[rank_], " bytes, and expects ",
                        bytes_from[rank_]));
  }
  enqueue("an all-to-all", [&](ncclComm_t communicator) {
    const auto* from = static_cast<const std::byte*>(input);
    auto* to = static_cast<std::byte*>(output);
    ncclResult_t result = ncclSuccess;
    for (int peer = 0; peer < size_ && !is_error(result); ++peer) {
      if (bytes_to[peer] > 0)
        result = ncclSend(from, bytes_to[peer], ncclUint8, peer, communicator, stream_);
      if (bytes_from[peer] > 0 && !is_error(result))
        result = ncclRecv(to, bytes_from[peer], ncclUint8, peer, communicator, stream_);
      from += bytes_to[peer];
      to += bytes_from[peer];
    }
    return result;
  });
}

void NcclGroup::broadcast(void* data, size_t bytes, int root) {
  enqueue("a broadcast", [&](ncclComm_t communicator) {
    return ncclBroadcast(data, data, bytes, ncclUint8, root, communicator, stream_);
  });
}

void NcclGroup::send(const void* data, size_t bytes, int peer) {
  check_peer(peer);
  enqueue("a send", [&](ncclComm_t communicator) {
    return ncclSend(data, bytes, ncclUint8, peer, communicator, stream_);
  });
}

void NcclGroup::receive(void* data, size_t bytes, int peer) {
  check_peer(peer);
  enqueue("a receive", [&](ncclComm_t communicator) {
    return ncclRecv(data, bytes, ncclUint8, peer, communicator, stream_);
  });
}

void NcclGroup::wait() {
  wait_for_nccl("connecting");
  // Not cudaStreamSynchronize, which would not return for as long as an abort takes.
  poll_until([&] {
    const cudaError_t status = cudaStreamQuery(stream_);
    // Otherwise torch's check after its next launch could take it for an error.
    if (status == cudaErrorNotReady) cudaGetLastError();
    const std::lock_guard lock(mutex_);
    if (status != cudaSuccess && status != cudaErrorNotReady)
      fail(cat("its stream failed: ", cudaGetErrorString(status)));
    // An aborted kernel also leaves the stream idle, so this comes after the query.
    return !is_busy("a transfer") && status == cudaSuccess;
  });
}

void NcclGroup::close() {
  wait();
  call("closing", ncclCommFinalize);
  std::unique_lock lock(mutex_);
  throw_if_failed();
  ncclComm_t finalized = std::exchange(communicator_, nullptr);
  fail("it is closed");
  lock.unlock();
  const ncclResult_t result = ncclCommDestroy(finalized);
  if (is_error(result)) throw NcclError(cat("closing an NCCL group failed: ", describe(result)));
}

void NcclGroup::abort() {
  const std::lock_guard lock(mutex_);
  fail("it was interrupted");
}

void NcclGroup::enqueue(const char* action, const Calls& calls) {
  wait_for_nccl("connecting");
  call(action, [&](ncclComm_t communicator) {
    if (const ncclResult_t begun = ncclGroupStart(); is_error(begun)) return begun;
    const ncclResult_t result = calls(communicator);
    // Even after an error, or the thread's next calls would join this group.
    const ncclResult_t ended = ncclGroupEnd();
    return is_error(result) ? result : ended;
  });
}

void NcclGroup::call(const char* action, const Calls& calls) {
  {
    const std::lock_guard lock(mutex_);
    throw_if_failed();
    record_result(action, calls(communicator_));
  }
  // A thread of NCCL's launches the kernel. An event recorded before then would not cover it.
  wait_for_nccl(action);
}

void NcclGroup::wait_for_nccl(const char* action) {
  poll_until([&] {
    const std::lock_guard lock(mutex_);
    return !is_busy(action);
  });
}

void NcclGroup::check_peer(int peer) const {
  if (peer < 0 || peer >= size_ || peer == rank_)
    throw NcclError(cat("rank ", rank_, " of ", size_, " has no peer ", peer));
}

/// A kernel whose peer is gone spins until the abort, so errors must be polled for between calls.
///
/// The abort is made here because it may wait for the whole device, and so for the kernels of other
/// groups. Those that are stuck too must be aborted at the same time.
void NcclGroup::watch() {
  std::unique_lock lock(mutex_);
  while (!failed_.wait_for(lock, kWatchInterval, [&] { return !failure_.empty(); })) {
    ncclResult_t state = ncclSuccess;
    record_result("polling", ncclCommGetAsyncError(communicator_, &state));
    record_result("work in the background", state);
  }
  ncclComm_t broken = std::exchange(communicator_, nullptr);
  lock.unlock();
  if (broken == nullptr) return;
  cudaSetDevice(device_);
  ncclCommAbort(broken);
}

bool NcclGroup::is_busy(const char* action) {
  throw_if_failed();
  ncclResult_t state = ncclSuccess;
  record_result("polling", ncclCommGetAsyncError(communicator_, &state));
  record_result(action, state);
  throw_if_failed();
  return state == ncclInProgress;
}

void NcclGroup::record_result(const char* action, ncclResult_t result) {
  if (is_error(result)) fail(cat(action, " failed: ", describe(result)));
}

void NcclGroup::fail(const std::string& cause) {
  if (failure_.empty())
    failure_ = cat("the NCCL group of rank ", rank_, " of ", size_, ": ", cause);
  failed_.notify_one();
}

void NcclGroup::throw_if_failed() const {
  if (!failure_.empty()) throw NcclError(failure_);
}

}  // namespace tugline
