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
    if (!std::exchange(call->answer.is_done, true)) call->answer.failure = cause;
    notify();
  }

  void notify(bool wakes_threads = true) {
    if (wakes_threads) changed.notify_all();
    for (const auto& on_progress : handles) {
      if (on_progress) on_progress();
    }
  }

  std::unique_ptr<Call> call;
  std::condition_variable changed;
  bool is_run = false;
  bool is_accepted = false;
  bool has_begun = false;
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

Scheduler::Scheduler(pb::ExportedModel model, int scopes, int callers,
                     std::function<void(int)> admit)
    : model_(std::move(model)), callers_(callers), admit_(std::move(admit)), by_scope_(scopes) {
  for (int scope = scopes - 1; scope >= 0; --scope) free_scopes_.push_back(scope);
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
  fresh->call = fresh->is_run ? make_run(model_, inputs ? *inputs : TensorBundle())
                              : make_sequence(model_, request.generate());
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
  for (; has_started_ && !waiting_.empty() && !free_scopes_.empty();
       waiting_.pop_front(), free_scopes_.pop_back()) {
    Entry& entry = *(by_scope_[free_scopes_.back()] = waiting_.front());
    entry.is_accepted = true;
    // A thread that waits for a forward pass is not woken just for its admission.
    entry.notify(/*wakes_threads=*/!entry.is_run);
    admit_(free_scopes_.back());
  }
}

std::optional<Iteration> Scheduler::next_iteration(int scope, std::optional<Iteration> finished) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = *by_scope_.at(scope);
  entry.has_begun = true;
  if (finished && !entry.call->answer.is_done) {
    finished->header.has_failure() ? entry.fail(finished->header.failure())
                                   : entry.call->take(std::move(finished->tensors));
    entry.notify();
  }
  try {
    return entry.call->next_iteration();
  } catch (const Error& error) {
    entry.fail(error.failure());
    return entry.call->next_iteration();
  }
}

void Scheduler::release_scope(int scope) {
  const std::scoped_lock lock(mutex_);
  by_scope_.at(scope).reset();
  free_scopes_.push_back(scope);
  admit_waiting();
  changed_.notify_all();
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
  for (const EntryPtr& entry : by_scope_) {
    if (entry && !(spares_runs && entry->is_run && entry->has_begun)) entry->fail(cause);
  }
}

void Scheduler::close(const pb::Failure& cause) {
  const std::scoped_lock lock(mutex_);
  fail_all(cause, true);
}

bool Scheduler::await_idle(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout,
                           [&] { return has_ended_ || free_scopes_.size() == by_scope_.size(); });
}

void Scheduler::end(const pb::Failure& cause) {
  const std::scoped_lock lock(mutex_);
  fail_all(cause, false);
  has_ended_ = true;
  changed_.notify_all();
}

}  // namespace tugline
