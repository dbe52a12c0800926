#include "runtime/serving/batch_scheduler.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <set>

#include "runtime/base/error.h"
#include "runtime/serving/call_feeds.h"

namespace tugline {
namespace {

/// A decoder that is not paged rounds by the size of its steps, so those never follow the load.
constexpr int64_t kFixedChunk = 128;

}  // namespace

void BatchScheduler::add(CallPtr call) {
  waiting_.push_back(std::move(call));
  sweep();
}

void BatchScheduler::sweep() {
  for (Running& running : running_) {
    if (running.call->answer.is_done) drop_cache(running);
  }
  std::erase_if(running_, [](const Running& running) {
    return running.call->answer.is_done && running.batches_in_flight == 0;
  });
  std::erase_if(waiting_, [](const CallPtr& call) { return call->answer.is_done; });
  for (; !waiting_.empty() && std::ssize(running_) < limits_.max_running; waiting_.pop_front())
    running_.push_back({std::move(waiting_.front()), ++last_id_});
}

bool BatchScheduler::is_in_a_batch(const Call& call) const {
  return std::ranges::any_of(running_, [&](const Running& running) {
    return running.call.get() == &call && running.batches_in_flight > 0;
  });
}

bool BatchScheduler::is_ready(const Running& running) {
  if (running.call->answer.is_done) return false;
  // The chunks of a prompt follow one another through the stages.
  return running.batches_in_flight == 0 ||
         (running.is_paged && running.scheduled < std::ssize(running.call->step().tokens));
}

bool BatchScheduler::may_have_batch() const {
  return !ended_.empty() || std::ranges::any_of(running_, is_ready);
}

std::optional<Batch> BatchScheduler::next_batch() {
  // The programs take turns, and so does each call that runs alone.
  std::vector<Running*> ready;
  for (Running& running : running_) {
    if (is_ready(running)) ready.push_back(&running);
  }
  std::ranges::stable_sort(ready, {}, [&](const Running* running) {
    const Call& call = *running->call;
    return call.runs_alone ? running->last_batch : last_batch_by_part_[call.step().part];
  });
  std::vector<Pick> picks;
  std::set<int> tried;
  for (auto first = ready.begin(); first != ready.end() && picks.empty(); ++first) {
    const Call& call = *(*first)->call;
    if (call.runs_alone || tried.insert(call.step().part).second) picks = pick_with(**first);
  }
  if (picks.empty() && ended_.empty()) return std::nullopt;
  Batch batch;
  counts_.set_batches(counts_.batches() + 1);
  batch.header.set_number(counts_.batches());
  batch.header.mutable_ended()->Assign(ended_.begin(), ended_.end());
  ended_.clear();
  describe(picks, batch);
  return batch;
}

std::vector<BatchScheduler::Pick> BatchScheduler::pick_with(Running& first) {
  const int part = first.call->step().part;
  std::vector<Running*> peers;
  for (Running& running : running_) {
    const Call& call = *running.call;
    const bool is_peer = !call.answer.is_done && !call.runs_alone && !first.call->runs_alone &&
                         call.step().part == part;
    if (is_peer || &running == &first) peers.push_back(&running);
  }
  // Each stage gets a share of the calls, so that all are busy.
  const size_t most_members = (peers.size() + limits_.stages - 1) / limits_.stages;
  std::erase_if(peers, [](const Running* running) { return !is_ready(*running); });
  std::ranges::stable_partition(peers, [&](const Running* running) {
    return running->cached_part == part &&
           running->scheduled + 1 == std::ssize(running->call->step().tokens);
  });

  std::vector<Pick> picks;
  int64_t budget = limits_.max_batch_tokens;
  bool is_full = false;
  for (Running* running : peers) {
    if (picks.size() == most_members || budget <= 0) break;
    // An older call may just have taken its blocks.
    if (!is_ready(*running)) continue;
    const NextStep step = running->call->step();
    if (step.decoder == nullptr) {
      if (step.rows > budget && !picks.empty()) break;
      picks.push_back({running, 0});
      budget -= step.rows;
      continue;
    }
    if (running->cached_part != part) {
      // No sequence overtakes one that waits for blocks.
      is_full = is_full || !open_cache(*running, step);
      if (is_full) continue;
    }
    if (!grow_cache(*running, step)) continue;
    const int64_t count = tokens_to_take(*running, step, budget);
    picks.push_back({running, count});
    budget -= count;
    running->last_batch = counts_.batches() + 1;
    if (running->is_paged && !running->call->runs_alone)
      blocks_.publish(running->table, step.tokens.first(running->scheduled + count));
  }
  return picks;
}

int64_t BatchScheduler::tokens_to_take(const Running& running, const NextStep& step,
                                       int64_t budget) {
  if (running.is_paged) return std::min(std::ssize(step.tokens) - running.scheduled, budget);
  const int64_t most = step.decoder->max_step() > 0 ? step.decoder->max_step() : kFixedChunk;
  return std::clamp<int64_t>(step.prompt_length - running.scheduled, 1, most);
}

bool BatchScheduler::open_cache(Running& running, const NextStep& step) {
  drop_cache(running);
  // Each sequence that has blocks may soon need one more.
  const int64_t reserve =
      limits_.cache_grows
          ? std::ranges::count_if(
                running_, [](const Running& other) { return other.cached_part.has_value(); })
          : 0;
  // The last token is always computed, for its logits.
  const int64_t reused = step.decoder->is_paged()
                             ? blocks_.reuse_prefix(running.table, step.part,
                                                    step.tokens.first(step.tokens.size() - 1))
                             : 0;
  const int64_t needed = limits_.blocks_for(std::ssize(step.tokens));
  if (needed - std::ssize(running.table.blocks) + reserve > blocks_.available()) {
    blocks_.free(running.table);
    return false;
  }
  blocks_.grow(running.table, needed);
  running.cached_part = step.part;
  running.is_paged = step.decoder->is_paged();
  running.scheduled = reused;
  if (!std::exchange(running.has_begun, true)) {
    running.call->answer.cached_tokens = std::min(reused, step.prompt_length);
    counts_.set_cached_tokens(counts_.cached_tokens() + running.call->answer.cached_tokens);
  }
  return true;
}

bool BatchScheduler::grow_cache(Running& running, const NextStep& step) {
  const int64_t needed = limits_.blocks_for(std::ssize(step.tokens));
  for (auto victim = running_.rbegin(); !blocks_.grow(running.table, needed); ++victim) {
    if (&*victim == &running) return false;
    // One that is in the batch already keeps its blocks.
    if (!victim->cached_part || victim->last_batch > static_cast<uint64_t>(counts_.batches()))
      continue;
    drop_cache(*victim);
    counts_.set_preemptions(counts_.preemptions() + 1);
  }
  return true;
}

void BatchScheduler::drop_cache(Running& running) {
  if (!std::exchange(running.cached_part, {})) return;
  if (!running.is_paged) ended_.push_back(running.id);
  blocks_.free(running.table);
  running.id = ++last_id_;
  running.scheduled = 0;
  running.is_paged = false;
}

void BatchScheduler::describe(std::span<const Pick> picks, Batch& batch) {
  InFlight& flight = in_flight_[batch.header.number()];
  std::vector<int64_t> tokens, positions, sampled;
  for (const auto& [running, count] : picks) {
    const NextStep step = running->call->step();
    batch.header.set_part(step.part);
    flight.is_paged = running->is_paged;
    flight.members.push_back(running);
    pb::BatchMember& member = *batch.header.add_members();
    member.set_call(running->id);
    member.set_past(running->scheduled);
    member.set_count(count);
    std::ranges::move(running->call->describe(member, picks.size() > 1),
                      std::back_inserter(batch.tensors));
    ++running->batches_in_flight;
    running->last_batch = batch.header.number();
    if (!running->call->runs_alone) last_batch_by_part_[step.part] = batch.header.number();
    running->scheduled += count;
    counts_.set_computed_tokens(counts_.computed_tokens() + count);
    if (!running->is_paged) continue;
    const auto blocks = running->table.blocks.begin();
    member.mutable_blocks()->Assign(blocks, blocks + limits_.blocks_for(running->scheduled));
    for (int64_t position = member.past(); position < running->scheduled; ++position) {
      tokens.push_back(step.tokens[position]);
      positions.push_back(position);
    }
    if (member.has_sampling()) sampled.push_back(std::ssize(tokens) - 1);
  }
  if (!flight.is_paged) return;
  if (sampled.empty()) sampled.push_back(0);
  batch.tensors = {as_row(tokens), as_row(positions), at::tensor(sampled, at::kLong)};
}

std::vector<BatchScheduler::CallPtr> BatchScheduler::finish(Batch batch) {
  const pb::BatchHeader& header = batch.header;
  const auto entry = in_flight_.extract(header.number());
  TUGLINE_CHECK(!entry.empty(), "a batch has come back twice");
  const InFlight& flight = entry.mapped();
  std::vector<CallPtr> changed;
  for (Running* running : flight.members) --running->batches_in_flight;
  if (header.has_failure()) recover(flight, header);
  const auto shares =
      std::max<int64_t>(std::ranges::count_if(header.members(), returns_tensors), 1);
  const auto share = std::ssize(batch.tensors) / shares;
  auto results = batch.tensors.begin();
  for (int i = 0; i < header.members_size(); ++i) {
    const pb::BatchMember& member = header.members(i);
    const CallPtr& call = flight.members[i]->call;
    const auto own = std::exchange(results, results + (returns_tensors(member) ? share : 0));
    const bool has_result = !header.has_failure() && member.call() == flight.members[i]->id &&
                            (member.has_sampling() || returns_tensors(member));
    if (has_result && !call->answer.is_done) {
      try {
        if (member.has_failure()) throw Error(member.failure());
        call->take(member, {own, results});
        counts_.set_generated_tokens(counts_.generated_tokens() + (member.has_sampling() ? 1 : 0));
      } catch (const Error& error) {
        call->answer.fail(error.failure());
      }
    }
    if (has_result || call->answer.is_done) changed.push_back(call);
  }
  sweep();
  return changed;
}

/// Nothing tells whose fault it was, so each member is tried again alone.
void BatchScheduler::recover(const InFlight& failed, const pb::BatchHeader& header) {
  if (failed.members.empty()) return;
  Running& first = *failed.members[0];
  if (failed.is_paged && !first.call->runs_alone) {
    // Others may already share blocks that the batch never wrote.
    for (Running& running : running_) {
      if (running.is_paged) drop_cache(running);
    }
    blocks_.forget_prefixes();
  }
  if (failed.members.size() == 1) first.call->answer.fail(header.failure());
  for (Running* running : failed.members) {
    drop_cache(*running);
    running->call->runs_alone = true;
  }
}

pb::ServingStats BatchScheduler::stats() const {
  pb::ServingStats stats = counts_;
  stats.set_running(std::ssize(running_));
  stats.set_waiting(std::ssize(waiting_));
  stats.set_kv_cache_tokens(limits_.cache_tokens());
  stats.set_kv_cache_tokens_used(limits_.cache_grows ? blocks_.used() * kKvBlockSize : 0);
  return stats;
}

}  // namespace tugline
