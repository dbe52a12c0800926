#include "runtime/serving/scheduler.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "runtime/base/error.h"

namespace tugline {
namespace {

// Each keeps its outputs. A rank that is further behind has its call computed again.
constexpr size_t kCallsKeptForOtherRanks = 4;

uint64_t digest_of(const pb::ServingRequest& request, const TensorBundle* inputs) {
  uint64_t digest = 0;
  auto add = [&](std::string_view bytes) {
    digest = XXH3_64bits_withSeed(bytes.data(), bytes.size(), digest);
  };
  add(request.SerializeAsString());
  for (size_t i = 0; inputs != nullptr && i < inputs->tensors.size(); ++i) {
    const at::Tensor& tensor = inputs->tensors[i];
    add(cat(inputs->labels[i].SerializeAsString(), tensor.sizes(), tensor.scalar_type()));
    add({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
  }
  return digest;
}

}  // namespace

struct Scheduler::Entry {
  void fail(const pb::Failure& cause) {
    if (!std::exchange(call->answer.is_done, true)) call->answer.failure = cause;
    changed.notify_all();
  }

  std::unique_ptr<Call> call;
  std::condition_variable changed;
  bool is_run = false;
  bool is_seated = false;
  bool has_begun = false;
  /// Those that are held now, and all that were given out.
  int tickets = 0;
  int callers = 0;
};

class Scheduler::LocalHandle final : public RequestHandle {
 public:
  LocalHandle(Scheduler& scheduler, EntryPtr entry)
      : scheduler_(scheduler), entry_(std::move(entry)) {}
  LocalHandle(const LocalHandle&) = delete;
  LocalHandle& operator=(const LocalHandle&) = delete;

  ~LocalHandle() override {
    const std::scoped_lock lock(scheduler_.mutex_);
    if (--entry_->tickets > 0 || entry_->call->answer.is_done) return;
    entry_->fail(Error(pb::Failure::CANCELLED, "cancelled").failure());
    std::erase(scheduler_.waiting_, entry_);
    std::erase_if(scheduler_.recent_, [&](const auto& each) { return each.second == entry_; });
  }

  Progress poll(std::chrono::milliseconds patience) override {
    std::unique_lock lock(scheduler_.mutex_);
    const Answer& answer = entry_->call->answer;
    entry_->changed.wait_for(lock, patience, [&] {
      return answer.is_done || told_ < std::ssize(answer.tokens) ||
             entry_->is_seated != was_seated_;
    });
    // The tokens before a failure come first.
    if (answer.failure && told_ == std::ssize(answer.tokens)) throw Error(*answer.failure);
    Progress progress{{}, answer.outputs};
    progress.news.set_is_accepted(was_seated_ = entry_->is_seated);
    progress.news.set_is_done(answer.is_done && !answer.failure);
    progress.news.mutable_tokens()->Assign(answer.tokens.begin() + told_, answer.tokens.end());
    told_ = std::ssize(answer.tokens);
    return progress;
  }

 private:
  Scheduler& scheduler_;
  EntryPtr entry_;
  bool was_seated_ = false;
  int64_t told_ = 0;
};

Scheduler::Scheduler(pb::ExportedModel model, int scopes, int callers)
    : model_(std::move(model)), callers_(callers), by_scope_(scopes) {
  for (int scope = scopes - 1; scope >= 0; --scope) vacant_.push_back(scope);
}

void Scheduler::begin(std::function<void(int)> knock) {
  const std::scoped_lock lock(mutex_);
  knock_ = std::move(knock);
  seat_waiting();
}

std::unique_ptr<RequestHandle> Scheduler::open(const pb::ServingRequest& request,
                                               BundlePtr inputs) {
  const Key key{request.number(), callers_ > 1 ? digest_of(request, inputs.get()) : 0};
  const auto fresh = std::make_shared<Entry>();
  fresh->is_run = request.has_run();
  fresh->call = fresh->is_run ? make_run(model_, inputs ? *inputs : TensorBundle())
                              : make_sequence(model_, request.generate());
  const std::scoped_lock lock(mutex_);
  if (refusal_) throw Error(*refusal_);
  const EntryPtr entry = callers_ > 1 ? share(key, fresh) : fresh;
  ++entry->tickets;
  if (entry == fresh) waiting_.push_back(entry);
  seat_waiting();
  return std::make_unique<LocalHandle>(*this, entry);
}

Scheduler::EntryPtr Scheduler::share(const Key& key, EntryPtr entry) {
  entry = recent_.try_emplace(key, entry).first->second;
  if (++entry->callers == callers_) recent_.erase(key);
  if (recent_.size() > kCallsKeptForOtherRanks) recent_.erase(recent_.begin());
  return entry;
}

void Scheduler::seat_waiting() {
  for (; knock_ && !waiting_.empty() && !vacant_.empty();
       waiting_.pop_front(), vacant_.pop_back()) {
    Entry& entry = *(by_scope_[vacant_.back()] = waiting_.front());
    entry.is_seated = true;
    // Only a sequence's caller waits for this.
    if (!entry.is_run) entry.changed.notify_all();
    knock_(vacant_.back());
  }
}

std::optional<Iteration> Scheduler::next_iteration(int scope, std::optional<Iteration> back) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = *by_scope_.at(scope);
  entry.has_begun = true;
  if (back && !entry.call->answer.is_done) {
    back->header.has_failure() ? entry.fail(back->header.failure())
                               : entry.call->take(std::move(back->tensors));
    entry.changed.notify_all();
  }
  try {
    return entry.call->next_iteration();
  } catch (const Error& error) {
    entry.fail(error.failure());
    return entry.call->next_iteration();
  }
}

void Scheduler::vacate(int scope) {
  const std::scoped_lock lock(mutex_);
  by_scope_.at(scope).reset();
  vacant_.push_back(scope);
  seat_waiting();
  changed_.notify_all();
}

void Scheduler::note_departure() {
  const std::scoped_lock lock(mutex_);
  ++departures_;
  changed_.notify_all();
}

bool Scheduler::await_departures(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, patience,
                           [&] { return has_ended_ || departures_ == callers_ - 1; });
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

bool Scheduler::await_emptiness(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, patience,
                           [&] { return has_ended_ || vacant_.size() == by_scope_.size(); });
}

void Scheduler::end(const pb::Failure& cause) {
  const std::scoped_lock lock(mutex_);
  fail_all(cause, false);
  has_ended_ = true;
  knock_ = nullptr;
  changed_.notify_all();
}

bool Scheduler::has_ended() const {
  const std::scoped_lock lock(mutex_);
  return has_ended_;
}

}  // namespace tugline
