#pragma once

#include <string>
#include <vector>

#include "messages/task.pb.h"
#include "runtime/collective/communicator.h"
#include "runtime/tensor/frame.h"

namespace tugline {

/// A collective's latency is small beside its time on the wire at this size, and little is left to
/// wait for when a backward pass ends.
inline constexpr int64_t kBucketBytes = 4 << 20;

/// Some of a rank's gradients, weights or buffers, and the collective that exchanges them with its
/// replicas. Each call of it has a value for each member, which may be undefined at first: a
/// micro-batch's gradient, a gathered weight, or another replica's buffer.
class Bucket {
 public:
  using Values = std::vector<at::Tensor>;

  /// The bucket points into `state`, which must outlive it.
  Bucket(const pb::Bucket& plan, const pb::RankProgram& program, State& state);

  pb::Bucket::Kind kind() const { return kind_; }
  bool takes_gradients() const {
    return kind_ == pb::Bucket::REDUCE_SCATTER || kind_ == pb::Bucket::SUM_ROWS;
  }
  int root() const { return root_; }
  int64_t bytes() const { return bytes_; }
  size_t size() const { return members_.size(); }
  const std::string& name(size_t member) const { return members_[member].name; }

  /// Returns the gradient as the member's value must be, with a copy only if its layout differs.
  at::Tensor conform(size_t member, const at::Tensor& gradient) const;

  /// The compute thread calls this before `exchange`, to allocate what is missing.
  void prepare(Values& values, c10::Device device) const;
  /// Any thread may call this. With `is_dummy`, the run has failed and its state may be unset, so
  /// the call only keeps the replicas' collectives matched.
  void exchange(Communicator& group, Values& values, bool is_dummy) const;
  /// The compute thread calls this after `exchange`.
  void apply(const Values& values) const;

 private:
  struct Member {
    /// Returns a tensor whose elements, in row-major order, are in the order of the exchange.
    at::Tensor in_order(const at::Tensor& tensor) const { return tensor.permute(order); }
    at::Tensor allocate(c10::Device device) const;
    /// Returns that replica's part of a flattened whole.
    at::Tensor part(const at::Tensor& flat, int replica) const;

    std::string name;
    c10::ScalarType dtype;
    std::vector<int64_t> sizes;
    /// The dimensions, from the outermost in memory to the innermost.
    std::vector<int64_t> order;
    std::vector<int64_t> bounds;
    at::Tensor* state;
  };

  void sum(Communicator& group, bool is_dummy) const;
  void sum_rows(Communicator& group, const at::Tensor& gradient, bool is_dummy) const;
  void reduce_scatter(Communicator& group, const Values& gradients, bool is_dummy) const;
  void gather(Communicator& group, const Values& wholes) const;
  void copy_from_root(Communicator& group, Values& values) const;

  pb::Bucket::Kind kind_;
  int root_;
  int64_t bytes_ = 0;
  std::vector<Member> members_;
};

}  // namespace tugline
