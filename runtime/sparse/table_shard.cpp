#include "runtime/sparse/table_shard.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "runtime/sparse/change_log.h"
#include "runtime/sparse/row_store.h"
#include "runtime/sparse/rows.h"
#include "runtime/sparse/table_bundles.h"

namespace tugline {
namespace {

/// Returns an undefined tensor if the request has none with that index.
at::Tensor column_of(const BundlePtr& tensors, size_t index, const std::string& table) {
  if (!tensors || index >= tensors->metas.size()) return {};
  const std::string& labelled = tensors->metas[index].table_name();
  TUGLINE_CHECK(labelled == table, "rows of ", labelled, " reached a shard of ", table);
  return tensors->tensors[index];
}

}  // namespace

class TableShard::Rows {
 public:
  explicit Rows(const pb::TableOptions& options)
      : options_(options),
        shape_(row_shape(options)),
        settings_(row_settings(options)),
        initialize_row_(row_initializer(options)),
        store_(shape_.stored) {}

  const RowStore& store() const { return store_; }
  ChangeLog& changes() { return changes_; }

  at::Tensor pull(std::span<const uint64_t> keys, const pb::PullRows& request) {
    const int width = request.whole() ? shape_.stored : shape_.visible;
    at::Tensor rows = at::empty({std::ssize(keys), width}, at::kFloat);
    auto* out = rows.mutable_data_ptr<float>();
    std::vector<float> absent_row(shape_.stored);
    const bool creates = request.unknown() == pb::PullRows::NEW_ROW;
    find_each(keys, creates, [&](size_t i, RowStore::Number number) {
      const bool is_absent = number == RowStore::kAbsent;
      if (is_absent && request.unknown() == pb::PullRows::PREVIEW) {
        initialize_row_(settings_, options_.dim(), keys[i], absent_row.data());
      }
      std::copy_n(is_absent ? absent_row.data() : store_.row(number), width, out + i * width);
    });
    return rows;
  }

  /// Updates one block of rows at a time, with the same loop as a pass's cache.
  void push(std::span<const uint64_t> keys, const at::Tensor& gradients) {
    constexpr size_t kBlockRows = 512;
    const float* gradient = rows_in(gradients, keys.size(), shape_.visible);
    const size_t stored = shape_.stored;
    std::vector<float> rows(std::min(kBlockRows, keys.size()) * stored);
    std::array<RowStore::Number, kBlockRows> numbers{};
    std::array<uint32_t, kBlockRows> in_order{};
    std::iota(in_order.begin(), in_order.end(), 0);
    for (size_t first = 0; first < keys.size(); first += kBlockRows) {
      const auto block = keys.subspan(first, std::min(kBlockRows, keys.size() - first));
      find_each(block, true, [&](size_t i, RowStore::Number number) {
        numbers[i] = number;
        std::copy_n(store_.row(number), stored, &rows[i * stored]);
      });
      update_rows(options_, rows.data(), block.data(), nullptr, {in_order.data(), block.size()},
                  gradient + first * shape_.visible);
      for (size_t i = 0; i < block.size(); ++i) write(numbers[i], &rows[i * stored], 0);
    }
  }

  /// `days` may be undefined.
  void put(std::span<const uint64_t> keys, const at::Tensor& rows, const at::Tensor& days) {
    const float* values = rows_in(rows, keys.size(), shape_.stored);
    if (days.defined()) check_table_tensor(days, at::kInt, std::ssize(keys));
    const int32_t* unseen = days.defined() ? days.const_data_ptr<int32_t>() : nullptr;
    store_.find_each(keys, true, [&](size_t i, RowStore::Number number, bool /*is_new*/) {
      write(number, values + i * shape_.stored, unseen != nullptr ? unseen[i] : 0);
    });
  }

  DumpedRows dump(const pb::DumpRows& request) {
    if (request.subject() == pb::DumpRows::EVICTED) return dump_evicted(request);
    const bool takes_all = request.subject() == pb::DumpRows::ALL;
    std::vector<RowStore::Number> numbers;
    size_t next = request.first();
    for (; next < store_.size() && numbers.size() < request.count(); ++next) {
      if (takes_all || changes_.has_changed(next))
        numbers.push_back(static_cast<RowStore::Number>(next));
    }
    const int64_t count = std::ssize(numbers);
    std::vector dumped{at::empty({count}, at::kLong), at::empty({count, shape_.stored}, at::kFloat),
                       at::empty({count}, at::kInt)};
    auto* keys = static_cast<uint64_t*>(dumped[0].mutable_data_ptr());
    auto* rows = dumped[1].mutable_data_ptr<float>();
    auto* days = static_cast<uint32_t*>(dumped[2].mutable_data_ptr());
    for (int64_t i = 0; i < count; ++i) {
      keys[i] = store_.key(numbers[i]);
      std::copy_n(store_.row(numbers[i]), shape_.stored, rows + i * shape_.stored);
      days[i] = changes_.unseen_days(numbers[i]);
    }
    return {std::move(dumped), next};
  }

  /// Returns how many rows it has evicted.
  size_t shrink(const pb::TableOptions& rules) {
    const size_t before = store_.size();
    const bool has_scores = options_.optimizer() == pb::TableOptions::SHOW_CLICK;
    const auto decay = static_cast<float>(rules.decay());
    const auto threshold = static_cast<float>(rules.delete_threshold());
    changes_.shrink([&](size_t number) {
      if (has_scores && ShowClickRule::decay(decay, store_.row(number)) < threshold) return false;
      return changes_.unseen_days(number) <= rules.delete_after_unseen_days();
    });
    return before - store_.size();
  }

 private:
  DumpedRows dump_evicted(const pb::DumpRows& request) const {
    const std::span<const uint64_t> all = changes_.evicted();
    const size_t first = std::min<size_t>(request.first(), all.size());
    const auto part = all.subspan(first, std::min<size_t>(request.count(), all.size() - first));
    const at::Tensor keys = at::empty({std::ssize(part)}, at::kLong);
    std::ranges::copy(part, static_cast<uint64_t*>(keys.mutable_data_ptr()));
    return {{keys}, first + part.size()};
  }

  /// Like `RowStore::find_each`, but it initialises new rows.
  template <class Visit>
  void find_each(std::span<const uint64_t> keys, bool create, const Visit& visit) {
    store_.find_each(keys, create, [&](size_t i, RowStore::Number number, bool is_new) {
      if (is_new) initialize_row_(settings_, options_.dim(), keys[i], store_.row(number));
      visit(i, number);
    });
  }

  void write(RowStore::Number number, const float* row, uint32_t unseen_days) {
    std::copy_n(row, shape_.stored, store_.row(number));
    changes_.record_write(number, unseen_days);
  }

  pb::TableOptions options_;
  RowShape shape_;
  RowSettings settings_;
  RowInitializer initialize_row_;
  RowStore store_;
  ChangeLog changes_{store_};
};

TableShard::TableShard() = default;
TableShard::~TableShard() = default;

TableShard::Rows& TableShard::rows() const {
  if (!rows_) throw Error(pb::Failure::CONFIG, "the table is closed");
  return *rows_;
}

pb::Done TableShard::open(const pb::OpenTable& request) {
  TUGLINE_CHECK(!rows_ && request.options().dim() > 0, "a shard cannot open ", request.name());
  rows_ = std::make_unique<Rows>(request.options());
  name_ = request.name();
  return {};
}

Reply<pb::Rows> TableShard::pull(const pb::PullRows& request, const BundlePtr& tensors) {
  const at::Tensor pulled = rows().pull(keys_in(column_of(tensors, 0, name_)), request);
  return {.tensors = table_bundle(name_, {pulled})};
}

pb::Applied TableShard::push(const pb::PushGradients& /*request*/, const BundlePtr& tensors) {
  rows().push(keys_in(column_of(tensors, 0, name_)), column_of(tensors, 1, name_));
  return {};
}

pb::Applied TableShard::put(const pb::PutRows& /*request*/, const BundlePtr& tensors) {
  rows().put(keys_in(column_of(tensors, 0, name_)), column_of(tensors, 1, name_),
             column_of(tensors, 2, name_));
  return {};
}

Reply<pb::RowDump> TableShard::dump(const pb::DumpRows& request) {
  DumpedRows dumped = rows().dump(request);
  Reply<pb::RowDump> reply{.tensors = table_bundle(name_, std::move(dumped.columns))};
  reply.message.set_next(dumped.next);
  return reply;
}

pb::Evicted TableShard::shrink(const pb::ShrinkTable& request) {
  pb::Evicted evicted;
  evicted.set_rows(rows().shrink(request.rules()));
  return evicted;
}

pb::TableSize TableShard::size(const pb::GetTableSize& /*request*/) {
  pb::TableSize size;
  size.set_rows(rows().store().size());
  size.set_bytes(rows().store().bytes());
  size.set_changed_rows(rows().changes().changed_rows());
  size.set_shrinks(rows().changes().shrinks());
  return size;
}

pb::Done TableShard::mark_saved(const pb::MarkSaved& /*request*/) {
  rows().changes().mark_saved();
  return {};
}

pb::Done TableShard::close(const pb::CloseTable& /*request*/) {
  rows();
  rows_.reset();
  return {};
}

}  // namespace tugline
