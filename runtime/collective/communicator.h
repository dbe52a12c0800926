#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

namespace tugline {

/// One rank's end of a process group. Tensors are dense and contiguous, and ranks are group-local.
///
/// All ranks make the same collective calls in the same order, each from one thread at a time. A
/// call waits for its peers without a timeout. Once a call has thrown, the group is unusable.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Sums in place. The result is bitwise equal on all ranks, and reproducible.
  virtual void all_reduce(const at::Tensor& tensor) = 0;
  /// Returns the ranks' tensors, which must have equal sizes, stacked on a new dim 0.
  virtual at::Tensor all_gather(const at::Tensor& tensor) = 0;
  /// Rank r gets the next `rows_to[r]` rows. Returns `rows_from[r]` rows from each, in rank order.
  virtual at::Tensor all_to_all(const at::Tensor& tensor, std::vector<int64_t> rows_to,
                                std::vector<int64_t> rows_from) = 0;
  virtual void broadcast(const at::Tensor& tensor, int root) = 0;

  /// For each rank, some flat tensors of one dtype. All ranks give the same sizes, which are not 0.
  using Shards = std::vector<std::vector<at::Tensor>>;
  /// Adds each rank's `terms[rank()]` to `sums`, one rank after another, and rounds after each.
  virtual void reduce_scatter(const Shards& terms, at::TensorList sums);
  /// Fills `shards[r]` with what rank r has there.
  virtual void all_gather_in_place(const Shards& shards);

  /// `send` may block until the peer calls `receive` with a tensor of the same size and dtype. Both
  /// ranks must make these calls between the same two collectives.
  virtual void send(const at::Tensor& tensor, int peer) = 0;
  virtual void receive(const at::Tensor& tensor, int peer) = 0;

  /// Waits until all calls so far have completed. Only calls on a GPU are asynchronous.
  virtual void wait() {}

  /// Makes the blocked call and all later ones throw. Any thread may call it.
  virtual void interrupt() = 0;
};

/// A key-value store through which the ranks of a group exchange what NCCL needs to connect.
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
