#pragma once

#include <atomic>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/file_descriptor.h"

namespace tugline::simulated {

/// One rank's sockets to the others of its group, in this process or another. Each is connected
/// when it is first used.
class Peers {
 public:
  enum Call : uint64_t { kTransfer, kAllReduce, kAllGather, kAllToAll, kBroadcast };

  /// Throws if another rank of the group has that GPU.
  Peers(std::string id, int rank, int size, int gpu);

  /// Waits for the peer's next call, and throws unless that is the counterpart of this one.
  void exchange(int peer, Call call, std::span<const std::byte> out, std::span<std::byte> in);

  void interrupt() { is_interrupted_ = true; }
  void check_not_interrupted() const;

 private:
  int socket_to(int peer);
  void await(int socket, short event) const;
  void write_all(int socket, std::span<const std::byte> bytes) const;
  void read_all(int socket, std::span<std::byte> bytes) const;

  std::string id_;
  int rank_;
  FileDescriptor claim_on_gpu_;
  FileDescriptor listener_;
  std::vector<FileDescriptor> sockets_;
  std::atomic<bool> is_interrupted_ = false;
};

}  // namespace tugline::simulated
