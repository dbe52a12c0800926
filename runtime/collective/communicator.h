#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

namespace tugline {

/// One rank's end of a group. Tensors are dense and contiguous, and ranks count within the group.
///
/// All ranks make the same collective calls in the same order, each from one thread at a time.
/// A call waits for its peers however long they take. Once one has thrown, the group is of no use.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Sums in place. All ranks get the same bits, and the same each time.
  virtual void all_reduce(const at::Tensor& tensor) = 0;
  /// The ranks' tensors, which have the same sizes, stacked on a new dim 0.
  virtual at::Tensor all_gather(const at::Tensor& tensor) = 0;
  /// Rank r gets the next `rows_to[r]` rows. Returns `rows_from[r]` rows from each, in rank order.
  virtual at::Tensor all_to_all(const at::Tensor& tensor, std::vector<int64_t> rows_to,
                                std::vector<int64_t> rows_from) = 0;
  virtual void broadcast(const at::Tensor& tensor, int root) = 0;

  /// It may wait for the peer's `receive`, into a tensor of the same size and dtype. Both ranks
  /// make these calls between the same two collectives.
  virtual void send(const at::Tensor& tensor, int peer) = 0;
  virtual void receive(const at::Tensor& tensor, int peer) = 0;

  /// Until all calls so far have taken effect. Only those on a GPU return before then.
  virtual void wait() {}

  /// From any thread: the call that waits, and all later ones, throw.
  virtual void interrupt() = 0;
};

/// How the ranks of a group pass each other what NCCL needs in order to connect.
class Rendezvous {
 public:
  Rendezvous() = default;
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  virtual ~Rendezvous() = default;

  virtual void publish(const std::string& key, const std::string& value) = 0;
  /// Waits until some rank has published it.
  virtual std::string await(const std::string& key) = 0;
};

}  // namespace tugline
