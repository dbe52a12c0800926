#include "actors/dist_model.h"

#include <c10/core/InferenceMode.h>
#include <malloc.h>

#include <iomanip>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/layout.h"
#include "runtime/tensor/tensor_meta.h"

namespace tugline {
namespace {

/// It uses memcpy, because a kernel would start a thread pool for each calling thread.
at::Tensor contiguous_copy(const at::Tensor& tensor) {
  if (!tensor.is_contiguous()) return tensor.clone(at::MemoryFormat::Contiguous);
  at::Tensor copy = tensor.new_empty(tensor.sizes());
  if (copy.numel() > 0)
    std::memcpy(copy.mutable_data_ptr(), tensor.const_data_ptr(), tensor.nbytes());
  return copy;
}

BundlePtr copy_in(const std::vector<DistModelTensor>& inputs) {
  BundlePtr bundle = make_bundle({});
  for (const DistModelTensor& input : inputs) {
    if (!input.data.defined())
      throw Error(pb::Failure::CONFIG, "the input '", input.name, "' has no data");
    check_dense(input.data, input.name);
    bundle->tensors.push_back(contiguous_copy(moved_to(c10::kCPU, input.data.detach())));
    pb::TensorMeta& label = bundle->metas.emplace_back();
    label.set_name(input.name);
    for (const std::vector<int64_t>& level : input.lod)
      label.add_lod()->mutable_offsets()->Assign(level.begin(), level.end());
    check_meta(label, input.data);
  }
  return bundle;
}

std::vector<DistModelTensor> copy_out(const TensorBundle& bundle) {
  std::vector<DistModelTensor> outputs;
  for (size_t i = 0; i < bundle.tensors.size(); ++i) {
    const pb::TensorMeta& label = bundle.metas.at(i);
    DistModelTensor& output =
        outputs.emplace_back(DistModelTensor{label.name(), contiguous_copy(bundle.tensors[i])});
    for (const pb::TensorMeta::Level& level : label.lod())
      output.lod.emplace_back(level.offsets().begin(), level.offsets().end());
  }
  return outputs;
}

}  // namespace

PendingCall::PendingCall(std::shared_ptr<RequestQueue> queue, const pb::ServingRequest& request,
                         BundlePtr inputs, TimeLimit limit, std::function<void()> check_interrupt)
    : queue_(std::move(queue)),
      handle_(queue_->submit(request, std::move(inputs))),
      limit_(limit),
      check_interrupt_(std::move(check_interrupt)) {}

void PendingCall::wait_until(const std::function<bool()>& holds) {
  using std::chrono::milliseconds;
  for (std::unique_lock lock(mutex_); handle_ && !holds();) {
    const std::chrono::duration<double> left =
        limit_ ? *limit_ - (std::chrono::steady_clock::now() - began_) : kInterruptInterval;
    std::unique_ptr<RequestHandle> handle = std::move(handle_);
    const auto timeout = std::chrono::ceil<milliseconds>(
        std::clamp<std::chrono::duration<double>>(left, milliseconds(0), kInterruptInterval));
    const Progress progress = handle->wait_for(timeout).value_or(Progress());
    is_accepted_ |= progress.message.is_accepted();
    tokens_.insert(tokens_.end(), progress.message.tokens().begin(),
                   progress.message.tokens().end());
    logprobs_.insert(logprobs_.end(), progress.message.logprobs().begin(),
                     progress.message.logprobs().end());
    cached_tokens_ = std::max<int64_t>(cached_tokens_, progress.message.cached_tokens());
    outputs_ = progress.tensors;
    if (progress.message.is_done() || is_cancelled_) return;
    if (left.count() <= 0) {
      throw Error(pb::Failure::TIMEOUT, "the call has had its ", limit_->count(),
                  " s, and is cancelled", is_accepted_ ? "" : "; the queue was full all that time");
    }
    handle_ = std::move(handle);
    if (holds() || !check_interrupt_) continue;
    // A signal handler may cancel.
    lock.unlock();
    check_interrupt_();
    lock.lock();
  }
}

void PendingCall::await_acceptance() {
  wait_until([&] { return is_accepted_; });
}

BundlePtr PendingCall::await_outputs() {
  wait_until([] { return false; });
  return std::move(outputs_);
}

std::optional<int64_t> PendingCall::next_token() {
  wait_until([&] { return !tokens_.empty(); });
  const std::scoped_lock lock(mutex_);
  if (tokens_.empty() || is_cancelled_) return std::nullopt;
  const int64_t token = tokens_.front();
  tokens_.pop_front();
  if (!logprobs_.empty()) {
    last_logprobs_ = std::move(logprobs_.front());
    logprobs_.pop_front();
  }
  return token;
}

void PendingCall::cancel() {
  is_cancelled_ = true;
  const std::scoped_lock lock(mutex_);
  handle_.reset();
}

DistModel::~DistModel() {
  try {
    close();
  } catch (const std::exception& error) {
    log::line(log::Level::kInfo, 0, "model", "did not close cleanly: ", brief_message(error));
  }
}

void DistModel::init() {
  const std::scoped_lock lifecycle(lifecycle_mutex_);
  if (is_closed_) throw Error(pb::Failure::CONFIG, "the model is closed");
  if (rank_) return;
  const c10::InferenceMode ordinary_tensors(false);
  std::shared_ptr<ServingRank> opened = open_serving_rank(completed(config_));
  const std::scoped_lock lock(mutex_);
  rank_ = std::move(opened);
}

std::shared_ptr<ServingRank> DistModel::rank() const {
  if (!home_.is_current())
    throw Error(pb::Failure::CONFIG, "a forked process cannot use its parent's model");
  const std::scoped_lock lock(mutex_);
  if (!rank_)
    throw Error(pb::Failure::CONFIG, is_closed_ ? "the model is closed" : "call init first");
  return rank_;
}

std::unique_ptr<PendingCall> DistModel::begin(pb::ServingRequest request, BundlePtr inputs,
                                              TimeLimit limit) {
  std::shared_ptr<RequestQueue> queue = rank()->queue();
  request.set_number(calls_++);
  return std::make_unique<PendingCall>(std::move(queue), request, std::move(inputs), limit,
                                       config_.job.check_interrupt);
}

std::vector<DistModelTensor> DistModel::run(const std::vector<DistModelTensor>& inputs,
                                            TimeLimit limit) {
  const c10::InferenceMode ordinary_tensors(false);
  auto elapsed_ms = [last = std::chrono::steady_clock::now()]() mutable {
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double, std::milli>(now - std::exchange(last, now)).count();
  };
  pb::ServingRequest request;
  request.set_run(true);
  const auto call = begin(std::move(request), copy_in(inputs), limit);
  const double feed_ms = elapsed_ms();
  const BundlePtr answer = call->await_outputs();
  const double run_ms = elapsed_ms();
  std::vector<DistModelTensor> outputs = copy_out(*answer);
  if (const double fetch_ms = elapsed_ms(); config_.enable_timer) {
    log::announce(cat(std::fixed, std::setprecision(3), "feed ", feed_ms, " ms, run ", run_ms,
                      " ms, fetch ", fetch_ms, " ms, total ", feed_ms + run_ms + fetch_ms, " ms"));
  }
  return outputs;
}

std::unique_ptr<PendingCall> DistModel::generate(const pb::Generation& generation, TimeLimit limit,
                                                 const std::vector<DistModelTensor>& inputs) {
  const c10::InferenceMode ordinary_tensors(false);
  pb::ServingRequest request;
  *request.mutable_generate() = generation;
  pb::Sampling& sampling = *request.mutable_generate()->mutable_sampling();
  if (sampling.top_p() == 0) sampling.set_top_p(1);
  if (!(sampling.temperature() >= 0 && sampling.top_p() > 0 && sampling.top_p() <= 1) ||
      generation.max_new_tokens() < 0) {
    throw Error(
        pb::Failure::CONFIG,
        "top_p must be from 0 to 1, and temperature and max_new_tokens must not be negative");
  }
  auto call = begin(std::move(request), inputs.empty() ? nullptr : copy_in(inputs), limit);
  call->await_acceptance();
  return call;
}

void DistModel::close() {
  if (!home_.is_current()) {
    // A forked child has none of the threads, and must not end its parent's ranks.
    static_cast<void>(new std::shared_ptr<ServingRank>(
        std::move(rank_)));  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks)
    return;
  }
  const std::scoped_lock lifecycle(lifecycle_mutex_);
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  std::shared_ptr<ServingRank> last = std::move(rank_);
  lock.unlock();
  if (!last) return;
  std::exchange(last, nullptr)->close();
  // The threads of a model that is opened next may take other arenas, and leave these unused.
  ::malloc_trim(0);
}

}  // namespace tugline
