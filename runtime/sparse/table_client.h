#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "messages/table.pb.h"
#include "runtime/rpc/router.h"
#include "runtime/sparse/table_bundles.h"

namespace tugline {

/// The client of a sharded table, for any rank and thread. Keys are int64 tensors with the bits of
/// uint64. Every call blocks, and the shards work on it in parallel.
class TableClient {
 public:
  using Unknown = pb::PullRows::Unknown;

  /// Opens an empty shard on each of `ranks`, which may repeat.
  static TableClient open(RpcRouter& rpc, const pb::TableOptions& options,
                          const std::vector<int>& ranks);

  TableClient(RpcRouter& rpc, pb::TableSpec spec) : rpc_(&rpc), spec_(std::move(spec)) {}

  const pb::TableSpec& spec() const { return spec_; }

  /// Returns copies of the whole rows of distinct keys. Without `create`, no row is
  /// added or changed, and an unknown key's visible part is zeros.
  at::Tensor take_rows(const at::Tensor& keys, bool create) const;
  /// Writes back rows that came from `take_rows`.
  void put_rows(const at::Tensor& keys, const at::Tensor& rows) const;

  /// Returns the visible part of the rows. Keys may repeat.
  at::Tensor pull(const at::Tensor& keys, Unknown unknown) const;
  /// Sums the gradients of equal keys in their order, and updates each key once.
  /// Throws a CONFIG error, and changes nothing, if a sum is not finite.
  void push(const at::Tensor& keys, const at::Tensor& gradients) const;

  DumpedRows dump(int shard, const pb::DumpRows& wanted) const;
  /// Writes rows that came from `dump`, even of a table with another number of shards.
  void restore(const std::vector<at::Tensor>& dumped) const;

  /// Changes are counted from here on.
  void mark_saved() const;

  pb::TableSize size() const;
  /// Ends a day: decays the counters, evicts the stale rows, and returns how many those were.
  uint64_t shrink(const pb::TableOptions& rules) const;
  /// Frees the rows. The job goes on.
  void close() const;

 private:
  /// Sends each shard its keys and their rows of the other `columns`, in chunks of a bounded size.
  /// If `pulled` is defined, the rows that come back go there, in the order of the keys.
  template <class Request>
  void exchange(const Request& request, const std::vector<at::Tensor>& columns,
                const at::Tensor& pulled = {}) const;
  at::Tensor fetch(const at::Tensor& keys, Unknown unknown, bool whole) const;
  template <class Request>
  std::vector<ReplyOf<Request>> call_all(const Request& request) const;

  RpcRouter* rpc_;
  pb::TableSpec spec_;
};

}  // namespace tugline
