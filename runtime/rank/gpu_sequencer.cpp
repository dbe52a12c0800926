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
  explicit OrderedSequencer(SequencerSetting setting) : setting_(std::move(setting)) {}

  void install(const pb::TaskGraph& graph) override {
    order_.clear();
    ordered_edges_.clear();
    step_tasks_.clear();
    for (const pb::Task& task : graph.tasks()) {
      if (task.in_minibatch_scope()) step_tasks_.insert(task.id());
    }
    if (has_fixed_order(graph)) {
      auto orders = launch_order(graph, crossing_edges(graph), nominal_seconds(graph));
      if (setting_.rank < std::ssize(orders)) order_ = std::move(orders[setting_.rank]);
      if (group_ == nullptr && setting_.open_group) group_ = &setting_.open_group();
    }
    next_ = order_.size();
    for (const Launch& launch : order_) {
      if (launch.peer >= 0) ordered_edges_.emplace(launch.task, launch.target);
    }
  }

  void begin(uint64_t attempt) override {
    attempt_ = attempt;
    next_ = 0;
    is_abandoned_ = has_woken_ = false;
    made_.clear();
    arrived_.clear();
    awaited_.clear();
    then_ = nullptr;
  }

  void abandon(uint64_t attempt) override {
    if (attempt != attempt_) begin(attempt);
    is_abandoned_ = true;
    then_ = nullptr;
  }

  void when_through(std::function<void()> then) override { then_ = std::move(then); }

  bool may_fire(int64_t task) const override {
    return order_.empty() || (is_next(Launch::Kind::kFire) && order_[next_].task == task);
  }

  bool has_transfers_before_reduction() const override {
    const auto transfer_or_reduction =
        std::find_if(order_.begin() + static_cast<ptrdiff_t>(next_), order_.end(),
                     [](const Launch& each) { return each.kind != Launch::Kind::kFire; });
    return !leaving_.empty() || transfer_or_reduction == order_.end() ||
           transfer_or_reduction->kind != Launch::Kind::kReduce;
  }

  void fire(int64_t task, int scope) override {
    const auto [first, last] = awaited_.equal_range({task, scope});
    for (auto each = first; each != last; ++each) each->second.block(gpu().compute_stream());
    awaited_.erase(first, last);
    if (!order_.empty()) step();
  }

  void send(EdgeMessage token) override {
    if (token.envelope.task().attempt() != attempt_ || is_abandoned_) return;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Edge edge = edge_of(token);
    PackedMessage packed = pack(std::move(token), gpu());
    if (ordered_edges_.contains(edge)) {
      made_[edge].push_back(std::move(packed));
    } else {
      set_out(std::move(packed), false);
    }
  }

  void arrive(EdgeMessage token) override {
    if (token.envelope.task().attempt() != attempt_) return;
    const Edge edge = edge_of(token);
    (ordered_edges_.contains(edge) ? arrived_[edge] : arrived_freely_).push_back(std::move(token));
  }

  bool needs_service() const override {
    try {
      return can_transmit() || can_launch() || !arrived_freely_.empty() || (then_ && is_through());
    } catch (const std::exception&) {
      // The device has failed, which `advance` will meet too.
      return true;
    }
  }

  bool must_be_polled() const override { return !leaving_.empty(); }

  void advance(const Outlets& outlets) override {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    for (EdgeMessage& token : std::exchange(arrived_freely_, {})) take_in(token, outlets);
    while (true) {
      if (can_transmit()) {
        transmit(outlets);
      } else if (can_launch()) {
        launch(outlets);
      } else {
        break;
      }
    }
    if (then_ && is_through()) std::exchange(then_, nullptr)();
  }

 private:
  using Edge = std::pair<int64_t, int64_t>;

  struct Leaving {
    EdgeMessage token;
    /// For NCCL, which gets it once the peer has been told.
    at::Tensor payload = {};
    /// The token's copy of the payload is whole when this has happened.
    std::optional<c10::Event> downloaded = {};
    bool is_told = false;
  };

  static Edge edge_of(const EdgeMessage& token) {
    return {token.envelope.task().source(), token.envelope.task().target()};
  }

  const Gpu& gpu() const { return setting_.gpu; }
  bool is_next(Launch::Kind kind) const {
    return next_ < order_.size() && order_[next_].kind == kind;
  }
  bool is_through() const { return next_ == order_.size() && leaving_.empty(); }

  void step() {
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
    if (next_ == order_.size() || (!leaving_.empty() && leaving_.back().payload.defined()))
      return false;
    if (is_next(Launch::Kind::kFire)) return is_abandoned_ || !has_woken_;
    if (is_next(Launch::Kind::kSend)) return is_abandoned_ || has_next(made_);
    // A reduction may hold the thread up, and with it the tokens that have yet to leave.
    return is_next(Launch::Kind::kReceive) ? has_next(arrived_) : leaving_.empty();
  }

  void launch(const Outlets& outlets) {
    const Launch& next = order_[next_];
    if (next.kind == Launch::Kind::kFire && !is_abandoned_) {
      has_woken_ = true;
      return outlets.wake(next.task);
    }
    if (next.kind == Launch::Kind::kSend) {
      set_out(is_abandoned_ ? void_token(next) : take_next(made_), group_ != nullptr);
    } else if (next.kind == Launch::Kind::kReceive) {
      EdgeMessage token = take_next(arrived_);
      take_in(token, outlets);
    } else if (next.kind == Launch::Kind::kReduce) {
      // NCCL does not promise that two communicators make progress at once.
      gpu().order(gpu().transfer_stream(), gpu().compute_stream());
      setting_.reduce(is_abandoned_);
      gpu().order(gpu().compute_stream(), gpu().transfer_stream());
    }
    step();
  }

  PackedMessage void_token(const Launch& send) const {
    EdgeMessage token{send.peer, {}, nullptr};
    token.envelope.set_sender(setting_.rank);
    token.envelope.set_is_void(true);
    pb::TaskMessage& message = *token.envelope.mutable_task();
    message.set_source(send.task);
    message.set_target(send.target);
    message.set_signal(pb::DATA_IS_READY);
    message.set_attempt(attempt_);
    return {std::move(token), {}};
  }

  void set_out(PackedMessage packed, bool directly) {
    Leaving leaving{std::move(packed.token)};
    if (packed.payload.defined() && directly && packed.payload.numel() > 0) {
      leaving.token.envelope.mutable_gpu_attachment()->set_is_direct(true);
      leaving.payload = std::move(packed.payload);
    } else if (packed.payload.defined()) {
      Gpu::InFlight download = gpu().download(packed.payload);
      leaving.token.bundle->tensors.push_back(std::move(download.bytes));
      leaving.downloaded = std::move(download.done);
    }
    leaving_.push_back(std::move(leaving));
  }

  bool can_transmit() const {
    if (leaving_.empty()) return false;
    const Leaving& first = leaving_.front();
    // The peer cannot receive before it has all of the envelope, and the send may wait for
    // that.
    if (first.is_told) return !setting_.links.at(first.token.rank)->must_be_polled();
    return !first.downloaded || first.downloaded->query();
  }

  void transmit(const Outlets& outlets) {
    Leaving& first = leaving_.front();
    if (!std::exchange(first.is_told, true)) {
      outlets.transmit(first.token);
      if (first.payload.defined()) return;
    } else {
      setting_.with_peers([&] {
        gpu().give_out(first.payload, [&] { group_->send(first.payload, first.token.rank); });
      });
    }
    leaving_.pop_front();
  }

  void take_in(EdgeMessage& token, const Outlets& outlets) {
    if (token.envelope.is_void() && !std::exchange(is_abandoned_, true)) outlets.halt();
    if (token.envelope.has_gpu_attachment()) {
      const pb::TaskMessage& message = token.envelope.task();
      auto receive = [&] {
        c10::Event done = unpack(token, gpu(), group_).done;
        // Several tasks of a rank may be sent the same variable of the step, and each then
        // reads the copy that came last.
        if (step_tasks_.contains(message.target())) return done.block(gpu().compute_stream());
        awaited_.emplace(std::pair(message.target(), message.scope()), std::move(done));
      };
      token.envelope.gpu_attachment().is_direct() ? setting_.with_peers(receive) : receive();
    }
    if (!is_abandoned_) outlets.deliver(token);
  }

  SequencerSetting setting_;
  Communicator* group_ = nullptr;
  /// Empty for a graph that has none.
  std::vector<Launch> order_;
  std::set<Edge> ordered_edges_;
  std::set<int64_t> step_tasks_;

  uint64_t attempt_ = 0;
  size_t next_ = 0;
  bool is_abandoned_ = false;
  bool has_woken_ = false;
  /// Tokens that wait for their place in the order, and those that have none.
  std::map<Edge, std::deque<PackedMessage>> made_;
  std::map<Edge, std::deque<EdgeMessage>> arrived_;
  std::deque<EdgeMessage> arrived_freely_;
  std::deque<Leaving> leaving_;
  /// By task and scope: the transfers that its firing must wait for.
  std::multimap<std::pair<int64_t, int>, c10::Event> awaited_;
  std::function<void()> then_;
};

}  // namespace

std::unique_ptr<GpuSequencer> make_sequencer(SequencerSetting setting) {
  return std::make_unique<OrderedSequencer>(std::move(setting));
}

}  // namespace tugline
