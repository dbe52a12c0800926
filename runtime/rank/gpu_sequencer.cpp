#include "runtime/rank/gpu_sequencer.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <deque>
#include <map>

#include "runtime/base/error.h"
#include "runtime/rank/gpu_messages.h"
#include "runtime/schedule/launch_order.h"

namespace tugline {
namespace {

class OrderedSequencer final : public GpuSequencer {
 public:
  explicit OrderedSequencer(SequencerContext context) : context_(std::move(context)) {}

  void install(const pb::TaskGraph& graph) override {
    order_.clear();
    ordered_edges_.clear();
    step_tasks_.clear();
    for (const pb::Task& task : graph.tasks()) {
      if (task.in_minibatch_scope()) step_tasks_.insert(task.id());
    }
    if (has_fixed_order(graph)) {
      auto orders = launch_order(graph, crossing_edges(graph), nominal_seconds(graph));
      if (context_.rank < std::ssize(orders)) order_ = std::move(orders[context_.rank]);
      if (group_ == nullptr && context_.open_group) group_ = &context_.open_group();
    }
    next_ = order_.size();
    for (const Launch& launch : order_) {
      if (launch.peer >= 0) ordered_edges_.emplace(launch.task, launch.target);
    }
  }

  void begin(uint64_t attempt) override {
    attempt_ = attempt;
    next_ = firings_ = 0;
    is_abandoned_ = has_woken_ = false;
    produced_.clear();
    arrived_.clear();
    awaited_.clear();
    then_ = nullptr;
  }

  void abandon(uint64_t attempt) override {
    if (attempt != attempt_) begin(attempt);
    is_abandoned_ = true;
    then_ = nullptr;
  }

  void when_drained(std::function<void()> then) override { then_ = std::move(then); }

  bool may_fire(int64_t task) const override {
    return order_.empty() ||
           (is_next(Launch::Kind::kFire) && order_[next_].task == task && !holds_firings_back());
  }

  void fire(int64_t task, int scope) override {
    const auto [first, last] = awaited_.equal_range({task, scope});
    for (auto each = first; each != last; ++each) each->second.block(gpu().compute_stream());
    awaited_.erase(first, last);
    if (!order_.empty()) step();
  }

  void send(EdgeMessage message) override {
    if (message.envelope.task().attempt() != attempt_ || is_abandoned_) return;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Edge edge = edge_of(message);
    PackedMessage packed = pack(std::move(message), gpu());
    if (ordered_edges_.contains(edge)) {
      produced_[edge].push_back(std::move(packed));
    } else {
      start_send(std::move(packed), false);
    }
  }

  void arrive(EdgeMessage message) override {
    if (message.envelope.task().attempt() != attempt_) return;
    const Edge edge = edge_of(message);
    (ordered_edges_.contains(edge) ? arrived_[edge] : unordered_).push_back(std::move(message));
  }

  bool needs_service() const override {
    try {
      return can_transmit() || can_launch() || !unordered_.empty() || (then_ && is_drained());
    } catch (const std::exception&) {
      // The device has failed, which `advance` will meet too.
      return true;
    }
  }

  bool must_be_polled() const override { return !outbound_.empty(); }

  void advance(const Callbacks& callbacks) override {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    for (EdgeMessage& message : std::exchange(unordered_, {})) start_receive(message, callbacks);
    while (true) {
      if (can_transmit()) {
        transmit(callbacks);
      } else if (can_launch()) {
        launch(callbacks);
      } else {
        break;
      }
    }
    if (then_ && is_drained()) std::exchange(then_, nullptr)();
  }

 private:
  using Edge = std::pair<int64_t, int64_t>;

  struct Outbound {
    EdgeMessage message;
    /// NCCL sends this once the peer has the envelope.
    at::Tensor payload = {};
    /// The message's copy of the payload is complete once this event has happened.
    std::optional<c10::Event> downloaded = {};
    bool is_envelope_sent = false;
  };

  static Edge edge_of(const EdgeMessage& message) {
    return {message.envelope.task().source(), message.envelope.task().target()};
  }

  const Gpu& gpu() const { return context_.gpu; }
  bool is_next(Launch::Kind kind) const {
    return next_ < order_.size() && order_[next_].kind == kind;
  }
  bool is_drained() const { return next_ == order_.size() && outbound_.empty(); }

  /// A collective may block the thread, and with it the messages that are still to be sent.
  bool holds_firings_back() const { return context_.has_collectives && !outbound_.empty(); }

  void step() {
    firings_ += is_next(Launch::Kind::kFire) ? 1 : 0;
    ++next_;
    has_woken_ = false;
  }

  template <class Queues>
  bool has_next(const Queues& queues) const {
    const auto queue = queues.find({order_[next_].task, order_[next_].target});
    return queue != queues.end() && !queue->second.empty();
  }

  template <class Queues>
  auto take_next(Queues& queues) {
    auto& queue = queues.at({order_[next_].task, order_[next_].target});
    auto first = std::move(queue.front());
    queue.pop_front();
    return first;
  }

  bool can_launch() const {
    // A send by NCCL keeps its place in the order.
    if (next_ == order_.size() || (!outbound_.empty() && outbound_.back().payload.defined()))
      return false;
    if (is_next(Launch::Kind::kFire))
      return !holds_firings_back() && (is_abandoned_ || !has_woken_);
    if (is_next(Launch::Kind::kSend)) return is_abandoned_ || has_next(produced_);
    return has_next(arrived_);
  }

  void launch(const Callbacks& callbacks) {
    const Launch& next = order_[next_];
    if (next.kind == Launch::Kind::kFire && !is_abandoned_) {
      has_woken_ = true;
      return callbacks.wake(next.task);
    }
    // The collectives of a firing that has failed, or is skipped, keep their place in the order.
    context_.skip_firings(firings_ + (next.kind == Launch::Kind::kFire ? 1 : 0));
    if (next.kind == Launch::Kind::kSend) {
      start_send(is_abandoned_ ? void_message(next) : take_next(produced_), group_ != nullptr);
    } else if (next.kind == Launch::Kind::kReceive) {
      EdgeMessage message = take_next(arrived_);
      start_receive(message, callbacks);
    }
    step();
  }

  PackedMessage void_message(const Launch& send) const {
    EdgeMessage message{send.peer, {}, nullptr};
    message.envelope.set_sender(context_.rank);
    message.envelope.set_is_void(true);
    pb::TaskMessage& task_message = *message.envelope.mutable_task();
    task_message.set_source(send.task);
    task_message.set_target(send.target);
    task_message.set_signal(pb::DATA_IS_READY);
    task_message.set_attempt(attempt_);
    return {std::move(message), {}};
  }

  void start_send(PackedMessage packed, bool directly) {
    Outbound outbound{std::move(packed.message)};
    if (packed.payload.defined() && directly && packed.payload.numel() > 0) {
      outbound.message.envelope.mutable_gpu_attachment()->set_is_direct(true);
      outbound.payload = std::move(packed.payload);
    } else if (packed.payload.defined()) {
      Gpu::InFlight download = gpu().download(packed.payload);
      outbound.message.bundle->tensors.push_back(std::move(download.bytes));
      outbound.downloaded = std::move(download.done);
    }
    outbound_.push_back(std::move(outbound));
  }

  bool can_transmit() const {
    if (outbound_.empty()) return false;
    const Outbound& first = outbound_.front();
    // The peer cannot receive before it has the whole envelope, and the send may wait for that.
    if (first.is_envelope_sent) return !context_.links.at(first.message.rank)->must_be_polled();
    return !first.downloaded || first.downloaded->query();
  }

  void transmit(const Callbacks& callbacks) {
    Outbound& first = outbound_.front();
    if (!std::exchange(first.is_envelope_sent, true)) {
      callbacks.transmit(first.message);
      if (first.payload.defined()) return;
    } else {
      context_.with_peers([&] {
        gpu().send_bytes(first.payload, [&] { group_->send(first.payload, first.message.rank); });
      });
    }
    outbound_.pop_front();
  }

  void start_receive(EdgeMessage& message, const Callbacks& callbacks) {
    if (message.envelope.is_void() && !std::exchange(is_abandoned_, true)) callbacks.halt();
    if (message.envelope.has_gpu_attachment()) {
      const pb::TaskMessage& task_message = message.envelope.task();
      auto receive = [&] {
        c10::Event done = unpack(message, gpu(), group_).done;
        // Several tasks of a rank may be sent the same variable of the step, and each then
        // reads the copy that came last.
        if (step_tasks_.contains(task_message.target())) return done.block(gpu().compute_stream());
        awaited_.emplace(std::pair(task_message.target(), task_message.scope()), std::move(done));
      };
      message.envelope.gpu_attachment().is_direct() ? context_.with_peers(receive) : receive();
    }
    if (!is_abandoned_) callbacks.deliver(message);
  }

  SequencerContext context_;
  Communicator* group_ = nullptr;
  /// It is empty for a graph without a launch order.
  std::vector<Launch> order_;
  std::set<Edge> ordered_edges_;
  std::set<int64_t> step_tasks_;

  uint64_t attempt_ = 0;
  size_t next_ = 0;
  size_t firings_ = 0;
  bool is_abandoned_ = false;
  bool has_woken_ = false;
  /// Messages that wait for their turn in the launch order, and those outside that order.
  std::map<Edge, std::deque<PackedMessage>> produced_;
  std::map<Edge, std::deque<EdgeMessage>> arrived_;
  std::deque<EdgeMessage> unordered_;
  std::deque<Outbound> outbound_;
  /// By task and scope: the transfers that its firing must wait for.
  std::multimap<std::pair<int64_t, int>, c10::Event> awaited_;
  std::function<void()> then_;
};

}  // namespace

std::unique_ptr<GpuSequencer> make_sequencer(SequencerContext context) {
  return std::make_unique<OrderedSequencer>(std::move(context));
}

}  // namespace tugline
