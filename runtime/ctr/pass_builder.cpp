#include "runtime/ctr/pass_builder.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "runtime/base/error.h"
#include "runtime/ctr/key_index.h"
#include "runtime/sparse/prefetch.h"
#include "runtime/sparse/rows.h"

namespace tugline {
namespace {

// Shuffled examples are far apart in memory, so they are prefetched.
constexpr size_t kExamplesFetchedAhead = 4;
constexpr size_t kKeysFetchedAhead = 24;
constexpr size_t kMaxKeysInABatch = size_t{1} << 24;

size_t bytes_in_part(WorkerPass& part) {
  size_t bytes = 0;
  part.for_each([&](const auto& array) { bytes += std::span(array).size_bytes(); });
  return bytes;
}

class PassBuilder {
 public:
  explicit PassBuilder(const PassLimits& limits)
      : limits_(limits),
        pass_{std::vector<WorkerPass>(limits.workers)},
        index_(limits.expected_keys),
        parts_(limits.workers),
        requested_(limits.workers) {}

  void add(std::span<const ExampleRef> batch) {
    const int workers = limits_.workers;
    double total_weight = 0;
    for (const ExampleRef& example : batch) total_weight += example.weight;
    const size_t step = pass_.workers[0].steps.size();
    for (WorkerPass& part : pass_.workers) {
      part.steps.extend(WorkerPass::kFields + 2 * static_cast<size_t>(workers));
      part.steps[step + WorkerPass::kGlobalExamples] = std::ssize(batch);
    }
    for (int worker = 0; worker < workers; ++worker) {
      const auto own = batch.first(std::min<size_t>(batch.size(), limits_.batch_size));
      batch = batch.subspan(own.size());
      add_keys(own, worker, step);
      add_values(own, pass_.workers[worker], total_weight > 0 ? 1 / total_weight : 0);
    }
    ++pass_.steps;
    if (limits_.gpu) measure_parts(step);
  }

  /// It assumes that all keys are new and belong to one worker. The first batch always fits.
  bool has_room_for(std::span<const ExampleRef> batch) const {
    if (!limits_.gpu || pass_.steps == 0) return true;
    const Examples& chunk = *batch[0].chunk;
    int64_t keys = 0;
    for (const ExampleRef& example : batch)
      keys += example.offsets()[chunk.slots] - example.offsets()[0];
    // A label and two weights come with each example, and two indices with each key.
    const int64_t values =
        int64_t{limits_.batch_size} * (chunk.slots + chunk.dense_width + 3) + 2 * keys;
    const int64_t fields = WorkerPass::kFields + 2 * int64_t{limits_.workers};
    const int64_t bytes = values * int64_t{sizeof(float)} + fields * int64_t{sizeof(int64_t)};
    return std::ranges::all_of(parts_, [&](const PartSizes& part) {
      return limits_.gpu->bytes_of({part.rows + keys, part.examples + limits_.batch_size,
                                    part.step_bytes + bytes, std::max(part.keys, keys),
                                    std::max(part.requested, keys), std::max(part.served, keys)}) <=
             limits_.gpu->bytes;
    });
  }

  bool is_full() {
    size_t bytes = pass_.keys * (limits_.bytes_for_a_row + KeyIndex::kMaxBytesPerKey) +
                   2 * pass_.labels.size() * sizeof(float);
    for (WorkerPass& part : pass_.workers) bytes += bytes_in_part(part);
    return bytes >= limits_.bytes || pass_.steps >= limits_.steps;
  }

  Pass take() && { return std::move(pass_); }

 private:
  /// A key's position among the rows that a batch requests from their owner.
  struct RowRef {
    uint32_t owner : 8;
    uint32_t position : 24;
  };

  /// The distinct rows that a batch requests from one owner, with spare capacity.
  struct Requested {
    std::vector<uint32_t> rows;
    uint32_t count = 0;
  };

  void measure_parts(size_t step) {
    for (int worker = 0; worker < limits_.workers; ++worker) {
      WorkerPass& part = pass_.workers[worker];
      PartSizes& sizes = parts_[worker];
      const int64_t* requested = &part.steps[step + WorkerPass::kFields];
      const int64_t* served = requested + limits_.workers;
      sizes.rows = std::ssize(part.keys);
      sizes.examples = std::ssize(part.labels);
      sizes.step_bytes =
          static_cast<int64_t>(bytes_in_part(part) - std::span(part.keys).size_bytes() -
                               std::span(part.slots).size_bytes());
      sizes.keys = std::max(sizes.keys, part.steps[step + WorkerPass::kKeys]);
      sizes.requested = std::max(sizes.requested, std::reduce(requested, served));
      sizes.served = std::max(sizes.served, std::reduce(served, served + limits_.workers));
      if (pass_.steps > 1) continue;
      if (const int64_t bytes = limits_.gpu->bytes_of(sizes); bytes > limits_.gpu->bytes) {
        throw Error(pb::Failure::CONFIG, "one batch takes ", bytes, " bytes on the GPU of worker ",
                    worker, ", and a pass has room for ", limits_.gpu->bytes,
                    "; lower batch_size, or raise gpu_memory_mb if it is set");
      }
    }
  }

  RowRef request_row(uint64_t key, int slot) {
    const uint32_t owner = part_of_key(key, limits_.workers);
    KeyIndex::Entry& entry = index_.find(key);
    if (entry.number == 0) {
      WorkerPass& part = pass_.workers[owner];
      part.keys.push_back(key);
      part.slots.push_back(slot);
      entry.number = static_cast<uint32_t>(part.keys.size());
      ++pass_.keys;
    }
    // A position from an earlier batch holds another row by now, or none. A branch on that would be
    // unpredictable, so there is none.
    auto& [rows, count] = requested_[owner];
    rows[count] = entry.number - 1;
    const uint32_t earlier = std::min(entry.position, count);
    entry.position = earlier + (count - earlier) * uint32_t{rows[earlier] != rows[count]};
    count += uint32_t{entry.position == count};
    return {owner, entry.position};
  }

  void gather_keys(std::span<const ExampleRef> batch) {
    keys_.clear();
    counts_.clear();
    for (size_t i = 0; i < batch.size(); ++i) {
      const ExampleRef& later = batch[std::min(i + 2 * kExamplesFetchedAhead, batch.size() - 1)];
      prefetch(later.offsets(), (later.chunk->slots + 1) * sizeof(uint32_t));
      __builtin_prefetch(&later.chunk->labels[later.row]);
      const ExampleRef& soon = batch[std::min(i + kExamplesFetchedAhead, batch.size() - 1)];
      const uint32_t soon_keys = soon.offsets()[soon.chunk->slots] - soon.offsets()[0];
      if (soon_keys > 0)
        prefetch(&soon.chunk->keys[soon.offsets()[0]], soon_keys * sizeof(uint64_t));

      const Examples& chunk = *batch[i].chunk;
      const uint32_t* offsets = batch[i].offsets();
      counts_.resize(counts_.size() + chunk.slots);
      std::transform(offsets + 1, offsets + 1 + chunk.slots, offsets, counts_.end() - chunk.slots,
                     std::minus());
      keys_.insert(keys_.end(), chunk.keys.begin() + offsets[0],
                   chunk.keys.begin() + offsets[chunk.slots]);
    }
    if (keys_.size() < kMaxKeysInABatch) return;
    throw Error(pb::Failure::CONFIG, "a batch has ", keys_.size(),
                " keys, and must have fewer than ", kMaxKeysInABatch, "; lower batch_size");
  }

  void request_rows(int slots) {
    index_.reserve(pass_.keys + keys_.size());
    refs_.resize(keys_.size());
    for (Requested& requested : requested_) requested.rows.resize(keys_.size());
    size_t next = 0;
    int slot = 0;
    for (const uint32_t count : counts_) {
      for (const size_t end = next + count; next < end; ++next) {
        __builtin_prefetch(
            index_.first_probe(keys_[std::min(next + kKeysFetchedAhead, keys_.size() - 1)]));
        refs_[next] = request_row(keys_[next], slot);
      }
      if (++slot == slots) slot = 0;
    }
  }

  void add_keys(std::span<const ExampleRef> batch, int worker, size_t step) {
    gather_keys(batch);
    request_rows(batch.empty() ? 0 : batch[0].chunk->slots);
    WorkerPass& part = pass_.workers[worker];
    std::vector<uint32_t> first_of(limits_.workers + 1);
    for (int owner = 0; owner < limits_.workers; ++owner) {
      const auto requested =
          std::span(requested_[owner].rows).first(std::exchange(requested_[owner].count, 0));
      WorkerPass& server = pass_.workers[owner];
      first_of[owner + 1] = first_of[owner] + static_cast<uint32_t>(requested.size());
      part.steps[step + WorkerPass::kFields + owner] = std::ssize(requested);
      server.steps[step + WorkerPass::kFields + limits_.workers + worker] = std::ssize(requested);
      server.served.append(requested);
    }
    std::ranges::transform(refs_, part.positions.extend(refs_.size()),
                           [&](RowRef ref) { return first_of[ref.owner] + ref.position; });
    const bool has_counts = std::ranges::any_of(counts_, [](uint32_t count) { return count != 1; });
    if (has_counts) part.counts.append(counts_);
    part.steps[step + WorkerPass::kExamples] = std::ssize(batch);
    part.steps[step + WorkerPass::kKeys] = std::ssize(refs_);
    part.steps[step + WorkerPass::kHasCounts] = has_counts ? 1 : 0;
  }

  void add_values(std::span<const ExampleRef> batch, WorkerPass& part, double scale) {
    for (const ExampleRef& example : batch) {
      const Examples& chunk = *example.chunk;
      const auto dense = std::span(chunk.dense)
                             .subspan(size_t{example.row} * chunk.dense_width, chunk.dense_width);
      part.dense.append(dense);
      part.labels.push_back(example.label());
      part.weights.push_back(static_cast<float>(example.weight * scale));
      if (limits_.gpu) part.score_weights.push_back(example.weight);
      pass_.labels.push_back(example.label());
      pass_.weights.push_back(example.weight);
      if (!chunk.ids.empty()) pass_.ids.push_back(chunk.ids[example.row]);
    }
  }

  const PassLimits& limits_;
  Pass pass_;
  KeyIndex index_;
  /// By worker. It is used only for GPUs.
  std::vector<PartSizes> parts_;
  // These four describe one worker's batch. `requested_` is by owner.
  std::vector<Requested> requested_;
  std::vector<uint64_t> keys_;
  std::vector<RowRef> refs_;
  std::vector<uint32_t> counts_;
};

}  // namespace

Pass build_pass(ExampleStream& stream, const PassLimits& limits, const std::atomic<bool>& stop) {
  PassBuilder builder(limits);
  for (bool is_full = false; !is_full; is_full = builder.is_full()) {
    if (stop) return {};
    const std::span<const ExampleRef> batch = stream.next_batch();
    if (batch.empty()) break;
    if (!builder.has_room_for(batch)) {
      stream.put_back(batch);
      break;
    }
    builder.add(batch);
  }
  return std::move(builder).take();
}

}  // namespace tugline
