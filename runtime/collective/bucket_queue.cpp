#include "runtime/collective/bucket_queue.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/tracer.h"

namespace tugline {
namespace {

const char* name_in_traces(pb::Bucket::Kind kind) {
  if (kind == pb::Bucket::REDUCE_SCATTER) return "reduce-scatter";
  if (kind == pb::Bucket::SUM) return "all-reduce";
  return kind == pb::Bucket::COPY ? "broadcast" : "all-gather";
}

}  // namespace

BucketQueue::BucketQueue(Communicator& group, std::unique_ptr<CollectiveStream> stream,
                         c10::Device device)
    : group_(group), device_(device), stream_(std::move(stream)) {}

void BucketQueue::plan(const pb::RankProgram& program, State& state) {
  // On a GPU, nothing has waited for a failed run's collectives yet.
  wait_up_to(started_);
  calls_.clear();
  buckets_.clear();
  for (const auto& [task, planned] : program.reduction().of_tasks()) {
    for (const pb::Bucket& bucket : planned.buckets())
      buckets_[task].emplace_back(bucket, program, state);
  }
}

void BucketQueue::begin(uint64_t attempt) {
  wait_up_to(started_);
  attempt_ = attempt;
  is_abandoned_ = false;
  calls_.clear();
  ends_.clear();
  spans_.clear();
  firing_ = started_ = ended_ = unasked_ = 0;
  for (const Firing& firing : firings_) {
    if (firing.runs_ops && has_buckets(firing.task)) {
      for (const Bucket& bucket : buckets_.at(firing.task)) calls_.push_back({&bucket, {}});
    }
    ends_.push_back(calls_.size());
  }
}

void BucketQueue::begin_firing() {
  const size_t end = ends_.at(firing_);
  unasked_ = first_of_firing();
  for (size_t i = unasked_; i < end; ++i) calls_[i].values.resize(calls_[i].bucket->size());
  if (firings_[firing_].reduces) {
    start_up_to(end);
    return wait_up_to(end);
  }
  // The ops go on from the buffers of the replica before, and the rest wait for this one's.
  for (size_t i = unasked_; i < end; ++i) {
    const Bucket& bucket = *calls_[i].bucket;
    if (bucket.kind() != pb::Bucket::COPY || bucket.root() != group_.rank()) continue;
    start_up_to(i);
    wait_up_to(i);
  }
}

std::vector<pb::TraceEvent> BucketQueue::end_firing() {
  const size_t end = ends_[firing_];
  drain_up_to(end, false);
  for (size_t i = first_of_firing(); i < end; ++i) {
    const pb::Bucket::Kind kind = calls_[i].bucket->kind();
    if (kind != pb::Bucket::GATHER && kind != pb::Bucket::GATHER_IN_PLACE) continue;
    wait_up_to(i + 1);
    calls_[i].values.clear();
  }
  // A large gradient would lie beside all that the next pass allocates.
  if (end > ended_ && calls_[end - 1].bucket->takes_gradients() &&
      calls_[end - 1].bucket->bytes() > kMostGradientBytesInFlight) {
    wait_up_to(end);
  }
  ++firing_;
  return std::exchange(spans_, {});
}

std::pair<size_t, size_t> BucketQueue::find(std::string_view name, bool is_gather) const {
  auto find_in = [&](size_t begin, size_t end) -> std::optional<std::pair<size_t, size_t>> {
    for (size_t i = begin; i < end; ++i) {
      const Bucket& bucket = *calls_[i].bucket;
      if (is_gather ? bucket.kind() != pb::Bucket::GATHER : !bucket.takes_gradients()) continue;
      for (size_t member = 0; member < bucket.size(); ++member) {
        if (bucket.name(member) == name && (is_gather || !calls_[i].values[member].defined()))
          return std::pair(i, member);
      }
    }
    return std::nullopt;
  };
  // Ops mostly come in the order of the buckets.
  const size_t likely = is_gather ? std::max(unasked_, first_of_firing() + 1) - 1 : started_;
  auto found = find_in(likely, ends_.at(firing_));
  if (!found && is_gather) found = find_in(first_of_firing(), likely);
  TUGLINE_CHECK(found.has_value(), "no bucket of this task holds '", name, "'");
  return *found;
}

void BucketQueue::reduce_scatter(std::string_view name, const at::Tensor& gradient) {
  const auto [call, member] = find(name, false);
  calls_[call].values[member] = calls_[call].bucket->conform(member, gradient);
  auto is_complete = [](const Call& each) {
    return each.bucket->takes_gradients() && std::ranges::all_of(each.values, &at::Tensor::defined);
  };
  while (started_ < ends_[firing_] && is_complete(calls_[started_])) start_up_to(started_ + 1);
}

at::Tensor BucketQueue::gather(std::string_view name) {
  const auto [call, member] = find(name, true);
  unasked_ = std::max(unasked_, call + 1);
  size_t next = call + 1;
  while (next < ends_[firing_] && calls_[next].bucket->kind() != pb::Bucket::GATHER) ++next;
  start_up_to((next < ends_[firing_] ? next : call) + 1);
  wait_up_to(call + 1);
  return std::move(calls_[call].values[member]);
}

void BucketQueue::all_reduce(const at::Tensor& tensor) {
  wait_up_to(started_);
  stream_->enqueue([this, tensor] { group_.all_reduce(tensor); });
  stream_->wait(0);
}

void BucketQueue::start_up_to(size_t end, bool is_dummy) {
  while (started_ < end) {
    Call& call = calls_[started_];
    call.values.resize(call.bucket->size());
    call.bucket->prepare(call.values, device_);
    stream_->enqueue([this, &call, is_dummy] {
      call.span.set_begin_ns(Tracer::now_ns());
      call.bucket->exchange(group_, call.values, is_dummy);
      call.span.set_end_ns(Tracer::now_ns());
    });
    size_t needed = ++started_ - 1;
    for (int64_t bytes = 0; needed > ended_; --needed) {
      const Bucket& older = *calls_[needed - 1].bucket;
      bytes += older.takes_gradients() ? older.bytes() : 0;
      if (bytes > kMostGradientBytesInFlight) break;
    }
    wait_up_to(needed);
  }
}

void BucketQueue::wait_up_to(size_t end) {
  if (end > ended_) stream_->wait(started_ - end);
  for (const size_t done = started_ - stream_->pending(); ended_ < done; ++ended_) {
    Call& call = calls_[ended_];
    if (!is_abandoned_) call.bucket->apply(call.values);
    if (call.bucket->kind() != pb::Bucket::GATHER) call.values.clear();
    call.span.set_kind(pb::TraceEvent::REDUCE);
    call.span.set_task(name_in_traces(call.bucket->kind()));
    call.span.set_bytes(call.bucket->bytes());
    spans_.push_back(std::move(call.span));
  }
}

void BucketQueue::drain_up_to(size_t end, bool is_dummy) {
  while (started_ < end) {
    Call& call = calls_[started_];
    start_up_to(started_ + 1, is_dummy);
    if (call.bucket->kind() != pb::Bucket::GATHER) continue;
    wait_up_to(started_);
    call.values.clear();
  }
}

void BucketQueue::abandon(uint64_t attempt) {
  if (attempt != attempt_) begin(attempt);
  is_abandoned_ = true;
}

void BucketQueue::skip_firings(size_t count) {
  if (count == 0 || ends_.empty() || started_ >= ends_.at(count - 1)) return;
  const auto last = std::ranges::find_if(firings_, &Firing::reduces) - firings_.begin();
  drain_up_to(ends_[std::min(count - 1, static_cast<size_t>(last))], true);
}

void BucketQueue::skip_all() {
  skip_firings(ends_.size());
  wait_up_to(started_);
  calls_.clear();
}

}  // namespace tugline
