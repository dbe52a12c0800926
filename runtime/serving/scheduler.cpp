#include "runtime/serving/scheduler.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "runtime/base/error.h"

namespace tugline {
namespace {

// Each of these keeps its outputs. A rank that lags further has its request computed again.
constexpr size_t kRequestsKeptForOtherRanks = 4;

uint64_t digest_of(const pb::ServingRequest& request, const TensorBundle* inputs) {
  uint64_t digest = 0;
  auto add = [&](std::string_view bytes) {
    digest = XXH3_64bits_withSeed(bytes.data(), bytes.size(), digest);
  };
  add(request.SerializeAsString());
  for (size_t i = 0; inputs != nullptr && i < inputs->tensors.size(); ++i) {
    const at::Tensor& tensor = inputs->tensors[i];
    add(cat(inputs->metas[i].SerializeAsString(), tensor.sizes(), tensor.scalar_type()));
    add({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
  }
  return digest;
}

}  // namespace

struct Scheduler::Entry {
  void fail(const pb::Failure& cause) {
    call->answer.fail(cause);
    notify();
  }

  void notify(bool wakes_threads = true) {
    if (wakes_threads) changed.notify_all();
    for (const auto& on_progress : handles) {
      if (on_progress) on_progress();
    }
  }

  std::shared_ptr<Call> call;
  std::condition_variable changed;
  bool is_run = false;
  bool is_accepted = false;
  /// The `on_progress` of each live handle, which may be null.
  std::list<std::function<void()>> handles;
  /// How many handles it has ever had.
  int callers = 0;
};

class Scheduler::LocalHandle final : public RequestHandle {
 public:
  /// The scheduler's lock must be held.
  LocalHandle(Scheduler& scheduler, EntryPtr entry, std::function<void()> on_progress)
      : scheduler_(scheduler),
        entry_(std::move(entry)),
        listed_(entry_->handles.insert(entry_->handles.end(), std::move(on_progress))) {}
  LocalHandle(const LocalHandle&) = delete;
  LocalHandle& operator=(const LocalHandle&) = delete;

  ~LocalHandle() override {
    const std::scoped_lock lock(scheduler_.mutex_);
    entry_->handles.erase(listed_);
    if (!entry_->handles.empty() || entry_->call->answer.is_done) return;
    entry_->fail(Error(pb::Failure::CANCELLED, "cancelled").failure());
    std::erase(scheduler_.waiting_, entry_);
    std::erase_if(scheduler_.recent_, [&](const auto& each) { return each.second == entry_; });
    scheduler_.open_.erase(entry_->call.get());
    scheduler_.batches_.sweep();
    scheduler_.has_news_ = true;
    scheduler_.admit_waiting();
  }

  std::optional<Progress> wait_for(std::chrono::milliseconds timeout) override {
    std::unique_lock lock(scheduler_.mutex_);
    const Answer& answer = entry_->call->answer;
    auto has_progress = [&] {
      return answer.is_done || tokens_reported_ < std::ssize(answer.tokens) ||
             entry_->is_accepted != was_accepted_;
    };
    if (timeout.count() > 0) entry_->changed.wait_for(lock, timeout, has_progress);
    if (!has_progress()) return std::nullopt;
    // The tokens before a failure come first.
    if (answer.failure && tokens_reported_ == std::ssize(answer.tokens))
      throw Error(*answer.failure);
    Progress progress{{}, answer.outputs};
    progress.message.set_is_accepted(was_accepted_ = entry_->is_accepted);
    progress.message.set_is_done(answer.is_done && !answer.failure);
    progress.message.mutable_tokens()->Assign(answer.tokens.begin() + tokens_reported_,
                                              answer.tokens.end());
    if (!answer.logprobs.empty()) {
      progress.message.mutable_logprobs()->Assign(answer.logprobs.begin() + tokens_reported_,
                                                  answer.logprobs.end());
    }
    progress.message.set_cached_tokens(answer.cached_tokens);
    tokens_reported_ = std::ssize(answer.tokens);
    return progress;
  }

 private:
  Scheduler& scheduler_;
  EntryPtr entry_;
  std::list<std::function<void()>>::iterator listed_;
  bool was_accepted_ = false;
  int64_t tokens_reported_ = 0;
};

Scheduler::Scheduler(pb::ExportedModel model, const BatchLimits& limits, int callers,
                     std::function<void(int)> admit)
    : model_(std::move(model)),
      limits_(limits),
      callers_(callers),
      admit_(std::move(admit)),
      batches_(limits) {
  for (int scope = limits.stages - 1; scope >= 0; --scope) free_scopes_.push_back(scope);
}

void Scheduler::start() {
  const std::scoped_lock lock(mutex_);
  has_started_ = true;
  admit_waiting();
  changed_.notify_all();
}

void Scheduler::await_start() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_started_ || has_ended_; });
}

std::unique_ptr<RequestHandle> Scheduler::submit(const pb::ServingRequest& request,
                                                 const BundlePtr& inputs,
                                                 std::function<void()> on_progress) {
  const Key key{request.number(), callers_ > 1 ? digest_of(request, inputs.get()) : 0};
  const auto fresh = std::make_shared<Entry>();
  fresh->is_run = request.has_run();
  const TensorBundle given = inputs ? *inputs : TensorBundle();
  fresh->call = fresh->is_run
                    ? make_run(model_, given, limits_.cache_tokens())
                    : make_sequence(model_, request.generate(), given, limits_.cache_tokens());
  const std::scoped_lock lock(mutex_);
  if (refusal_) throw Error(*refusal_);
  const EntryPtr entry = callers_ > 1 ? deduplicate(key, fresh) : fresh;
  if (entry == fresh) waiting_.push_back(entry);
  admit_waiting();
  return std::make_unique<LocalHandle>(*this, entry, std::move(on_progress));
}

Scheduler::EntryPtr Scheduler::deduplicate(const Key& key, EntryPtr entry) {
  entry = recent_.try_emplace(key, entry).first->second;
  if (++entry->callers == callers_) recent_.erase(key);
  if (recent_.size() > kRequestsKeptForOtherRanks) recent_.erase(recent_.begin());
  return entry;
}

void Scheduler::admit_waiting() {
  if (!has_started_ || has_ended_) return;
  for (; !waiting_.empty() && batches_.size() < limits_.max_running + limits_.max_waiting;
       waiting_.pop_front()) {
    const EntryPtr& entry = waiting_.front();
    if (!entry->call->answer.is_done) open_[entry->call.get()] = entry;
    batches_.add(entry->call);
    has_news_ = entry->is_accepted = true;
    // A thread that waits for a forward pass is not woken just for its admission.
    entry->notify(/*wakes_threads=*/!entry->is_run);
  }
  if (!has_news_ || starting_scope_ || free_scopes_.empty() || !batches_.may_have_batch()) return;
  starting_scope_ = free_scopes_.back();
  free_scopes_.pop_back();
  admit_(*starting_scope_);
}

std::optional<Batch> Scheduler::next_batch(int scope, std::optional<Batch> finished) {
  const std::scoped_lock lock(mutex_);
  if (finished) {
    for (const auto& call : batches_.finish(std::move(*finished))) {
      const auto entry = open_.find(call.get());
      if (entry == open_.end()) continue;
      entry->second->notify();
      if (call->answer.is_done) open_.erase(entry);
    }
  }
  // No other scope is admitted for the batch that this one is about to take.
  const std::optional<int> other = std::exchange(starting_scope_, scope);
  admit_waiting();
  starting_scope_ = other == scope ? std::nullopt : other;
  std::optional<Batch> batch = batches_.next_batch();
  has_news_ = batch.has_value();
  admit_waiting();
  return batch;
}

void Scheduler::release_scope(int scope) {
  const std::scoped_lock lock(mutex_);
  free_scopes_.push_back(scope);
  admit_waiting();
  changed_.notify_all();
}

pb::ServingStats Scheduler::stats() {
  const std::scoped_lock lock(mutex_);
  if (refusal_) throw Error(*refusal_);
  pb::ServingStats stats = batches_.stats();
  stats.set_waiting(stats.waiting() + std::ssize(waiting_));
  const int64_t own = max_length_of(model_), cache = limits_.cache_tokens();
  stats.set_max_length(own > 0 && cache > 0 ? std::min(own, cache) : std::max(own, cache));
  return stats;
}

void Scheduler::remove_caller() {
  const std::scoped_lock lock(mutex_);
  ++callers_left_;
  changed_.notify_all();
}

bool Scheduler::await_other_callers(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout,
                           [&] { return has_ended_ || callers_left_ == callers_ - 1; });
}

void Scheduler::fail_all(const pb::Failure& cause, bool spares_runs) {
  refusal_ = refusal_.value_or(cause);
  recent_.clear();
  for (const EntryPtr& entry : std::exchange(waiting_, {})) entry->fail(cause);
  std::erase_if(open_, [&](const auto& each) {
    Entry& entry = *each.second;
    if (spares_runs && entry.is_run && batches_.is_in_a_batch(*entry.call)) return false;
    entry.fail(cause);
    return true;
  });
  batches_.sweep();
}

void Scheduler::close(const pb::Failure& cause) {
  const std::scoped_lock lock(mutex_);
  fail_all(cause, true);
}

bool Scheduler::await_idle(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(
      lock, timeout, [&] { return has_ended_ || std::ssize(free_scopes_) == limits_.stages; });
}

void Scheduler::end(const pb::Failure& cause) {
  const std::scoped_lock lock(mutex_);
  fail_all(cause, false);
  has_ended_ = true;
  changed_.notify_all();
}

}  // namespace tugline
