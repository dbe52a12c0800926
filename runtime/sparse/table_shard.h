#pragma once

#include <memory>

#include "runtime/rpc/operations.h"

namespace tugline {

/// One shard of a sparse table. Its actor owns it, and table.proto describes the requests.
/// Unless it is open, every request but `open` throws a CONFIG error.
class TableShard {
 public:
  TableShard();
  ~TableShard();

  pb::Done open(const pb::OpenTable& request);
  Reply<pb::Rows> pull(const pb::PullRows& request, const BundlePtr& tensors);
  pb::Applied push(const pb::PushGradients& request, const BundlePtr& tensors);
  pb::Applied put(const pb::PutRows& request, const BundlePtr& tensors);
  Reply<pb::RowDump> dump(const pb::DumpRows& request);
  pb::Evicted shrink(const pb::ShrinkTable& request);
  pb::TableSize size(const pb::GetTableSize& request);
  pb::Done mark_saved(const pb::MarkSaved& request);
  pb::Done close(const pb::CloseTable& request);

 private:
  class Rows;
  Rows& rows() const;

  std::string name_;
  std::unique_ptr<Rows> rows_;
};

}  // namespace tugline
