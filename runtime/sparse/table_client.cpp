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

// For each shard. Such a piece is still in the cache when its receiver reads it.
constexpr size_t kPieceBytes = size_t{1} << 20;
// So that the shards have the next piece while the caller unpacks an answer.
constexpr size_t kRoundsInFlight = 3;

/// A request that one shard has yet to answer.
struct ShardErrand {
  /// Of its keys, counted from `first`.
  std::vector<uint32_t> positions;
  size_t first = 0;
  std::future<Letter> answer;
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

std::vector<ShardErrand> errands_for(std::span<const uint64_t> keys, size_t first, int shards) {
  std::vector<ShardErrand> errands(shards);
  for (ShardErrand& errand : errands) {
    errand.first = first;
    errand.positions.reserve(keys.size() / shards * 9 / 8);
  }
  for (uint32_t i = 0; i < keys.size(); ++i) {
    errands[part_of_key(keys[i], shards)].positions.push_back(i);
  }
  return errands;
}

at::Tensor gather_for(const ShardErrand& errand, const at::Tensor& column) {
  std::vector<int64_t> sizes = column.sizes().vec();
  sizes[0] = std::ssize(errand.positions);
  at::Tensor part = at::empty(sizes, column.options());
  const size_t bytes = bytes_of_a_row(column);
  const auto* from = static_cast<const std::byte*>(column.const_data_ptr()) + errand.first * bytes;
  auto* to = static_cast<std::byte*>(part.mutable_data_ptr());
  for (const uint32_t position : errand.positions) {
    copy_row(to, from + position * bytes, bytes);
    to += bytes;
  }
  return part;
}

void finish_errand(ShardErrand& errand, const at::Tensor& answers) {
  const Letter answer = errand.answer.get();
  if (!answers.defined()) return;
  TUGLINE_CHECK(answer.bundle && answer.bundle->tensors.size() == 1, "a shard sent no rows");
  const size_t bytes = bytes_of_a_row(answers);
  const auto* from = reinterpret_cast<const std::byte*>(rows_in(
      answer.bundle->tensors[0], errand.positions.size(), static_cast<int>(answers.size(1))));
  auto* to = static_cast<std::byte*>(answers.mutable_data_ptr()) + errand.first * bytes;
  for (const uint32_t position : errand.positions) {
    copy_row(to + position * bytes, from, bytes);
    from += bytes;
  }
}

/// The distinct keys, and the sum of each one's rows.
std::vector<at::Tensor> sum_by_key(std::span<const uint64_t> keys, const float* rows, int width) {
  if (keys.size() >= UINT32_MAX) {
    throw Error(pb::Failure::CONFIG, "a push takes fewer than 2^32 keys, not ", keys.size());
  }
  const at::Tensor distinct = at::empty({std::ssize(keys)}, at::kLong);
  const at::Tensor sums = at::empty({std::ssize(keys), width}, at::kFloat);
  auto* key_at = static_cast<uint64_t*>(distinct.mutable_data_ptr());
  auto* sum_at = sums.mutable_data_ptr<float>();
  // Open addressing: a slot is 0, or a distinct key's place plus 1.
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

TableClient TableClient::open(Post& post, const pb::TableOptions& options,
                              const std::vector<int>& ranks) {
  TUGLINE_CHECK(!ranks.empty(), "a table has no shards");
  // Only rank 0 opens tables, so no other shard on the site has these ids.
  static std::atomic<int32_t> next_id = 0;
  int32_t id = next_id.fetch_add(static_cast<int32_t>(ranks.size()));
  pb::TablePlace place;
  *place.mutable_options() = options;
  place.set_name(cat("table ", id));
  for (const int rank : ranks) {
    pb::Addressee& shard = *place.add_shards();
    shard.set_rank(rank);
    shard.set_kind(pb::Addressee::TABLE_SHARD);
    shard.set_id(id++);
  }
  pb::ShardRequest request;
  *request.mutable_open()->mutable_options() = options;
  request.mutable_open()->set_name(place.name());
  TableClient client(post, std::move(place));
  client.ask_all(request);
  return client;
}

at::Tensor TableClient::take_rows(const at::Tensor& keys, bool create) const {
  return fetch(keys, create ? pb::ShardRequest::Pull::NEW_ROW : pb::ShardRequest::Pull::ZEROS,
               true);
}

at::Tensor TableClient::pull(const at::Tensor& keys, Unknown unknown) const {
  return fetch(keys, unknown, false);
}

at::Tensor TableClient::fetch(const at::Tensor& keys, Unknown unknown, bool whole) const {
  pb::ShardRequest request;
  request.mutable_pull()->set_unknown(unknown);
  request.mutable_pull()->set_whole(whole);
  const RowShape shape = row_shape(place_.options());
  at::Tensor rows = at::empty({keys.numel(), whole ? shape.stored : shape.visible}, at::kFloat);
  exchange(request, {keys}, rows);
  return rows;
}

void TableClient::put_rows(const at::Tensor& keys, const at::Tensor& rows) const {
  restore({keys, rows});
}

void TableClient::restore(const std::vector<at::Tensor>& dumped) const {
  const int64_t count = dumped.at(0).numel();
  check_table_tensor(dumped.at(1), at::kFloat, {count, row_shape(place_.options()).stored});
  if (dumped.size() > 2) check_table_tensor(dumped[2], at::kInt, count);
  pb::ShardRequest request;
  request.mutable_put();
  exchange(request, dumped);
}

void TableClient::push(const at::Tensor& keys, const at::Tensor& gradients) const {
  const int width = row_shape(place_.options()).visible;
  pb::ShardRequest request;
  request.mutable_push();
  exchange(request, sum_by_key(keys_in(keys), rows_in(gradients, keys.numel(), width), width));
}

DumpedRows TableClient::dump(int shard, const pb::ShardRequest::Dump& wanted) const {
  TUGLINE_CHECK(shard >= 0 && shard < place_.shards_size(), "there is no shard ", shard);
  pb::ShardRequest request;
  *request.mutable_dump() = wanted;
  const Letter answer = post_->ask(place_.shards(shard), Letter::of(request)).get();
  TUGLINE_CHECK(answer.bundle, "a shard sent no rows");
  return {answer.bundle->tensors, answer.as<pb::TableSize>().next()};
}

void TableClient::mark_saved() const {
  pb::ShardRequest request;
  request.mutable_mark_saved();
  ask_all(request);
}

pb::TableSize TableClient::size() const {
  pb::ShardRequest request;
  request.mutable_count();
  return ask_all(request);
}

pb::TableSize TableClient::shrink(const pb::TableOptions& rules) const {
  pb::ShardRequest request;
  *request.mutable_shrink() = rules;
  return ask_all(request);
}

void TableClient::close() const {
  pb::ShardRequest request;
  request.mutable_close();
  ask_all(request);
}

void TableClient::exchange(const pb::ShardRequest& request, const std::vector<at::Tensor>& columns,
                           const at::Tensor& answers) const {
  const std::span<const uint64_t> keys = keys_in(columns[0]);
  const int shards = place_.shards_size();
  size_t row_bytes = answers.defined() ? bytes_of_a_row(answers) : 0;
  for (const at::Tensor& column : columns) row_bytes += bytes_of_a_row(column);
  const size_t round_keys = std::max<size_t>(kPieceBytes / row_bytes, 1) * shards;

  std::deque<ShardErrand> pending;
  const auto wait_until_at_most = [&](size_t errands) {
    for (; pending.size() > errands; pending.pop_front()) finish_errand(pending.front(), answers);
  };
  for (size_t first = 0; first < keys.size(); first += round_keys) {
    wait_until_at_most((kRoundsInFlight - 1) * shards);
    auto errands =
        errands_for(keys.subspan(first, std::min(round_keys, keys.size() - first)), first, shards);
    for (int shard = 0; shard < shards; ++shard) {
      ShardErrand& errand = errands[shard];
      if (errand.positions.empty()) continue;
      std::vector<at::Tensor> parts;
      parts.reserve(columns.size());
      for (const at::Tensor& column : columns) parts.push_back(gather_for(errand, column));
      errand.answer =
          post_->ask(place_.shards(shard),
                     Letter::of(request, table_bundle(place_.name(), std::move(parts)), true));
      pending.push_back(std::move(errand));
    }
  }
  wait_until_at_most(0);
}

pb::TableSize TableClient::ask_all(const pb::ShardRequest& request) const {
  std::vector<std::future<Letter>> answers;
  for (const pb::Addressee& shard : place_.shards()) {
    answers.push_back(post_->ask(shard, Letter::of(request)));
  }
  pb::TableSize total;
  for (std::future<Letter>& answer : answers) {
    const auto size = answer.get().as<pb::TableSize>();
    total.set_rows(total.rows() + size.rows());
    total.set_bytes(total.bytes() + size.bytes());
    total.set_evicted(total.evicted() + size.evicted());
    total.set_changed_rows(total.changed_rows() + size.changed_rows());
    total.set_shrinks(size.shrinks());
  }
  return total;
}

}  // namespace tugline
