#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>

namespace tugline {

class NcclError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// One rank's end of an NCCL communicator, over plain device memory. It needs only CUDA and NCCL.
///
/// One thread at a time makes the calls. Each returns once its kernel is on `stream`; the first
/// with a peer also waits for that peer to connect. After a failure or `abort`, all throw
/// NcclError, and the kernels that were under way end and leave their outputs undefined.
///
/// A CUDA graph that has captured a call must be destroyed before the group, which waits for it.
class NcclGroup {
 public:
  /// The process that makes an id listens for its ranks, so it must live until they have connected.
  static ncclUniqueId new_id();

  /// Starts to connect on the current device, and does not wait. `stream` outlives the group.
  NcclGroup(const ncclUniqueId& id, int rank, int size, cudaStream_t stream);
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;
  /// Aborts, unless it is closed.
  ~NcclGroup();

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Sums in place.
  void all_reduce(void* data, size_t count, ncclDataType_t type);
  /// `all` takes `bytes` from each rank.
  void all_gather(const void* own, void* all, size_t bytes);
  /// Rank r gets the next `bytes_to[r]` of `input`, and fills the next `bytes_from[r]` of `output`.
  void all_to_all(const void* input, std::span<const size_t> bytes_to, void* output,
                  std::span<const size_t> bytes_from);
  void broadcast(void* data, size_t bytes, int root);
  void send(const void* data, size_t bytes, int peer);
  void receive(void* data, size_t bytes, int peer);

  /// Waits until it is connected and the stream is idle. Only then are the outputs known to be
  /// good.
  void wait();
  /// All ranks call it. It waits until the peers have all that was sent, and frees the
  /// communicator.
  void close();
  /// Any thread may call it at any time. It does not wait.
  void abort();

 private:
  using Calls = std::function<ncclResult_t(ncclComm_t)>;

  void enqueue(const char* action, const Calls& calls);
  void call(const char* action, const Calls& calls);
  void wait_for_nccl(const char* action);
  void check_peer(int peer) const;
  void watch();

  // These need the mutex to be held.
  bool is_busy(const char* action);
  void record_result(const char* action, ncclResult_t result);
  void fail(const std::string& cause);
  void throw_if_failed() const;

  int rank_;
  int size_;
  int device_ = 0;
  cudaStream_t stream_;

  /// Held during each NCCL call, because none may overlap the abort.
  std::mutex mutex_;
  std::condition_variable failed_;
  ncclComm_t communicator_ = nullptr;
  /// The first cause. Once it is set, only the watchdog touches the communicator.
  std::string failure_;
  std::thread watchdog_;
};

}  // namespace tugline
