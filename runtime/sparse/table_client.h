#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "messages/table.pb.h"
#include "runtime/rpc/post.h"
#include "runtime/sparse/table_bundles.h"

namespace tugline {

/// A table's shards as one table, from any rank and thread. Keys are int64 tensors with the bits of
/// uint64. Every call blocks, and the shards work on it side by side.
class TableClient {
 public:
  using Unknown = pb::ShardRequest::Pull::Unknown;

  /// Opens an empty shard on each of `ranks`, which may repeat.
  static TableClient open(Post& post, const pb::TableOptions& options,
                          const std::vector<int>& ranks);

  TableClient(Post& post, pb::TablePlace place) : post_(&post), place_(std::move(place)) {}

  const pb::TablePlace& place() const { return place_; }

  /// The whole rows of distinct keys, in memory of the caller's own. Without `create`, no row is
  /// added or changed, and an unknown key's visible part is zeros.
  at::Tensor take_rows(const at::Tensor& keys, bool create) const;
  /// Puts back what `take_rows` gave.
  void put_rows(const at::Tensor& keys, const at::Tensor& rows) const;

  /// The visible rows of any keys.
  at::Tensor pull(const at::Tensor& keys, Unknown unknown) const;
  /// Sums the gradients of equal keys in their order, and updates each key once.
  /// Throws a CONFIG error, and changes nothing, if a sum is not finite.
  void push(const at::Tensor& keys, const at::Tensor& gradients) const;

  DumpedRows dump(int shard, const pb::ShardRequest::Dump& wanted) const;
  /// Puts what `dump` gave, whatever the shards were then.
  void restore(const std::vector<at::Tensor>& dumped) const;

  /// Changes are counted from here on.
  void mark_saved() const;

  pb::TableSize size() const;
  /// Ends a day: decays the counters, and evicts the stale rows.
  pb::TableSize shrink(const pb::TableOptions& rules) const;
  /// Frees the rows, on a site that goes on.
  void close() const;

 private:
  /// Sends each shard its keys and their rows of the other `columns`, in pieces of a bounded size.
  /// If `answers` is defined, the rows that come back go there, in the order of the keys.
  void exchange(const pb::ShardRequest& request, const std::vector<at::Tensor>& columns,
                const at::Tensor& answers = {}) const;
  at::Tensor fetch(const at::Tensor& keys, Unknown unknown, bool whole) const;
  pb::TableSize ask_all(const pb::ShardRequest& request) const;

  Post* post_;
  pb::TablePlace place_;
};

}  // namespace tugline
