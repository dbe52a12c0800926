#include "runtime/sparse/table_client.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <span>

#include "runtime/sparse/rows.h"
#include "runtime/sparse/table_bundles.h"

namespace tugline {
namespace {

// A chunk of this size for each shard is still in the CPU's cache when the shard reads it.
constexpr size_t kChunkBytes = size_t{1} << 20;
// The shards work on the next chunks while the caller unpacks a reply.
constexpr size_t kChunksInFlight = 3;

/// The keys of one chunk that belong to one shard.
struct ShardKeys {
  /// Their positions among all keys, counted from `first`.
  std::vector<uint32_t> positions;
  size_t first = 0;
};

size_t bytes_of_a_row(const at::Tensor& column) {
  return (column.dim() > 1 ? column.size(1) : 1) * column.itemsize();
}

/// A row is a few words, for which calling memcpy costs more than copying does.
inline void copy_row(std::byte* to, const std::byte* from, size_t bytes) {
  constexpr size_t kStride = 16;
  if (bytes == sizeof(uint64_t)) {
    std::memcpy(to, from, sizeof(uint64_t));
  } else if (bytes < kStride) {
    std::memcpy(to, from, bytes);
  } else {
    for (size_t at = 0; at + kStride < bytes; at += kStride)
      std::memcpy(to + at, from + at, kStride);
    std::memcpy(to + bytes - kStride, from + bytes - kStride, kStride);
  }
}

std::vector<ShardKeys> split_keys(std::span<const uint64_t> keys, size_t first, int shards) {
  std::vector<ShardKeys> by_shard(shards);
  for (ShardKeys& own : by_shard) {
    own.first = first;
    own.positions.reserve(keys.size() / shards * 9 / 8);
  }
  for (uint32_t i = 0; i < keys.size(); ++i) {
    by_shard[part_of_key(keys[i], shards)].positions.push_back(i);
  }
  return by_shard;
}

at::Tensor gather_for(const ShardKeys& own, const at::Tensor& column) {
  std::vector<int64_t> sizes = column.sizes().vec();
  sizes[0] = std::ssize(own.positions);
  at::Tensor part = at::empty(sizes, column.options());
  const size_t bytes = bytes_of_a_row(column);
  const auto* from = static_cast<const std::byte*>(column.const_data_ptr()) + own.first * bytes;
  auto* to = static_cast<std::byte*>(part.mutable_data_ptr());
  for (const uint32_t position : own.positions) {
    copy_row(to, from + position * bytes, bytes);
    to += bytes;
  }
  return part;
}

void scatter_reply(const ShardKeys& own, const BundlePtr& reply, const at::Tensor& pulled) {
  const size_t bytes = bytes_of_a_row(pulled);
  const auto* from = reinterpret_cast<const std::byte*>(rows_in(
      required(reply).tensors.at(0), own.positions.size(), static_cast<int>(pulled.size(1))));
  auto* to = static_cast<std::byte*>(pulled.mutable_data_ptr()) + own.first * bytes;
  for (const uint32_t position : own.positions) {
    copy_row(to + position * bytes, from, bytes);
    from += bytes;
  }
}

/// Returns the distinct keys, and the sum of each one's rows.
std::vector<at::Tensor> sum_by_key(std::span<const uint64_t> keys, const float* rows, int width) {
  if (keys.size() >= UINT32_MAX) {
    throw Error(pb::Failure::CONFIG, "a push takes fewer than 2^32 keys, not ", keys.size());
  }
  const at::Tensor distinct = at::empty({std::ssize(keys)}, at::kLong);
  const at::Tensor sums = at::empty({std::ssize(keys), width}, at::kFloat);
  auto* key_at = static_cast<uint64_t*>(distinct.mutable_data_ptr());
  auto* sum_at = sums.mutable_data_ptr<float>();
  // Open addressing: a slot is 0, or a distinct key's index plus 1.
  constexpr size_t kAhead = 16;
  std::vector<uint32_t> slots(std::bit_ceil(2 * keys.size()));
  const size_t mask = slots.size() - 1;
  int64_t count = 0;
  for (size_t i = 0; i < keys.size(); ++i, rows += width) {
    if (i + kAhead < keys.size()) __builtin_prefetch(&slots[scramble(keys[i + kAhead]) & mask]);
    size_t slot = scramble(keys[i]) & mask;
    while (slots[slot] != 0 && key_at[slots[slot] - 1] != keys[i]) slot = (slot + 1) & mask;
    if (slots[slot] == 0) {
      key_at[count] = keys[i];
      copy_row(reinterpret_cast<std::byte*>(sum_at + count * width),
               reinterpret_cast<const std::byte*>(rows), width * sizeof(float));
      slots[slot] = static_cast<uint32_t>(++count);
    } else {
      float* sum = sum_at + size_t{slots[slot] - 1} * width;
      for (int column = 0; column < width; ++column) sum[column] += rows[column];
    }
  }
  const float* end = sum_at + count * width;
  const float* bad =
      std::find_if_not<const float*>(sum_at, end, [](float x) { return std::isfinite(x); });
  if (bad != end) {
    throw Error(pb::Failure::CONFIG, "the gradient of key ", key_at[(bad - sum_at) / width],
                " holds ", *bad, "; no row was updated");
  }
  return {distinct.narrow(0, 0, count), sums.narrow(0, 0, count)};
}

}  // namespace

template <class Request>
void TableClient::exchange(const Request& request, const std::vector<at::Tensor>& columns,
                           const at::Tensor& pulled) const {
  const std::span<const uint64_t> keys = keys_in(columns[0]);
  const int shards = spec_.shards_size();
  size_t row_bytes = pulled.defined() ? bytes_of_a_row(pulled) : 0;
  for (const at::Tensor& column : columns) row_bytes += bytes_of_a_row(column);
  const size_t chunk_keys = std::max<size_t>(kChunkBytes / row_bytes, 1) * shards;

  std::deque<std::pair<ShardKeys, ReplyFuture<Request>>> pending;
  const auto wait_until_at_most = [&](size_t requests) {
    for (; pending.size() > requests; pending.pop_front()) {
      const BundlePtr rows = pending.front().second.get().tensors;
      if (pulled.defined()) scatter_reply(pending.front().first, rows, pulled);
    }
  };
  for (size_t first = 0; first < keys.size(); first += chunk_keys) {
    wait_until_at_most((kChunksInFlight - 1) * shards);
    auto by_shard =
        split_keys(keys.subspan(first, std::min(chunk_keys, keys.size() - first)), first, shards);
    for (int shard = 0; shard < shards; ++shard) {
      ShardKeys& own = by_shard[shard];
      if (own.positions.empty()) continue;
      std::vector<at::Tensor> parts;
      parts.reserve(columns.size());
      for (const at::Tensor& column : columns) parts.push_back(gather_for(own, column));
      pending.emplace_back(
          std::move(own),
          rpc_->call(spec_.shards(shard), request, table_bundle(spec_.name(), std::move(parts))));
    }
  }
  wait_until_at_most(0);
}

template <class Request>
std::vector<ReplyOf<Request>> TableClient::call_all(const Request& request) const {
  std::vector<ReplyFuture<Request>> pending;
  for (const pb::ActorAddress& shard : spec_.shards())
    pending.push_back(rpc_->call(shard, request));
  std::vector<ReplyOf<Request>> replies;
  replies.reserve(pending.size());
  for (ReplyFuture<Request>& reply : pending) replies.push_back(reply.get().message);
  return replies;
}

TableClient TableClient::open(RpcRouter& rpc, const pb::TableOptions& options,
                              const std::vector<int>& ranks) {
  TUGLINE_CHECK(!ranks.empty(), "a table has no shards");
  // Only rank 0 opens tables, so no other shard of the job has these ids.
  static std::atomic<int32_t> next_id = 0;
  int32_t id = next_id.fetch_add(static_cast<int32_t>(ranks.size()));
  pb::TableSpec spec;
  *spec.mutable_options() = options;
  spec.set_name(cat("table ", id));
  for (const int rank : ranks)
    *spec.add_shards() = actor_address(pb::ActorAddress::TABLE_SHARD, rank, id++);
  pb::OpenTable request;
  *request.mutable_options() = options;
  request.set_name(spec.name());
  TableClient client(rpc, std::move(spec));
  client.call_all(request);
  return client;
}

at::Tensor TableClient::take_rows(const at::Tensor& keys, bool create) const {
  return fetch(keys, create ? pb::PullRows::NEW_ROW : pb::PullRows::ZEROS, true);
}

at::Tensor TableClient::pull(const at::Tensor& keys, Unknown unknown) const {
  return fetch(keys, unknown, false);
}

at::Tensor TableClient::fetch(const at::Tensor& keys, Unknown unknown, bool whole) const {
  pb::PullRows request;
  request.set_unknown(unknown);
  request.set_whole(whole);
  const RowShape shape = row_shape(spec_.options());
  at::Tensor rows = at::empty({keys.numel(), whole ? shape.stored : shape.visible}, at::kFloat);
  exchange(request, {keys}, rows);
  return rows;
}

void TableClient::put_rows(const at::Tensor& keys, const at::Tensor& rows) const {
  restore({keys, rows});
}

void TableClient::restore(const std::vector<at::Tensor>& dumped) const {
  const int64_t count = dumped.at(0).numel();
  check_table_tensor(dumped.at(1), at::kFloat, {count, row_shape(spec_.options()).stored});
  if (dumped.size() > 2) check_table_tensor(dumped[2], at::kInt, count);
  exchange(pb::PutRows(), dumped);
}

void TableClient::push(const at::Tensor& keys, const at::Tensor& gradients) const {
  const int width = row_shape(spec_.options()).visible;
  exchange(pb::PushGradients(),
           sum_by_key(keys_in(keys), rows_in(gradients, keys.numel(), width), width));
}

DumpedRows TableClient::dump(int shard, const pb::DumpRows& wanted) const {
  TUGLINE_CHECK(shard >= 0 && shard < spec_.shards_size(), "there is no shard ", shard);
  const auto reply = rpc_->call(spec_.shards(shard), wanted).get();
  return {required(reply.tensors).tensors, reply.message.next()};
}

void TableClient::mark_saved() const { call_all(pb::MarkSaved()); }

pb::TableSize TableClient::size() const {
  pb::TableSize total;
  for (const pb::TableSize& size : call_all(pb::GetTableSize())) {
    total.set_rows(total.rows() + size.rows());
    total.set_bytes(total.bytes() + size.bytes());
    total.set_changed_rows(total.changed_rows() + size.changed_rows());
    total.set_shrinks(size.shrinks());
  }
  return total;
}

uint64_t TableClient::shrink(const pb::TableOptions& rules) const {
  pb::ShrinkTable request;
  *request.mutable_rules() = rules;
  uint64_t total = 0;
  for (const pb::Evicted& evicted : call_all(request)) total += evicted.rows();
  return total;
}

void TableClient::close() const { call_all(pb::CloseTable()); }

}  // namespace tugline
