#include <algorithm>

#include "actors/system/rank_context.h"
#include "runtime/base/error.h"
#include "runtime/base/flight_recorder.h"
#include "runtime/schedule/firing.h"

namespace tugline {
namespace {

/// One task of any type: it feeds messages to the type's firing rule, runs its ops when the rule
/// allows, and sends what the rule says.
class InterceptorActor final : public ComputeActor<Interceptor> {
 public:
  InterceptorActor(caf::actor_config& config, RankContext* context, int listed,
                   const pb::TaskGraph& graph)
      : ComputeActor(config, context->loop),
        context_(*context),
        task_(graph.tasks(listed)),
        listed_(listed),
        rule_(FiringRule::make(task_, graph)) {}

  behavior_type make_behavior() override {
    return {
        [this](const pb::TaskMessage& message, const BundlePtr& bundle) {
          within(message.attempt(), [&] { receive(message, bundle); });
        },
        [this](TurnAtom) {
          wants_turn_ = false;
          within(attempt_, [&] { advance(true); });
        },
    };
  }

 private:
  RankState& state() const { return *context_.state; }
  Scopes& scopes() const { return state().scopes(); }
  const std::string& task_name() const { return context_.tasks.at(task_.id()).name; }

  /// The scope in which the task's body runs when its input is for `scope`.
  int body_scope(int scope) const {
    return task_.in_minibatch_scope() ? state().minibatch_scope() : scope;
  }

  /// Does `work` if `attempt` is the one in progress, and reports what it throws.
  template <class Work>
  void within(uint64_t attempt, const Work& work) {
    if (!context_.state || attempt != state().attempt()) return;
    if (std::exchange(attempt_, attempt) != attempt) {
      rule_->reset();
      credit_wait_.reset();
    }
    try {
      work();
    } catch (const std::exception& error) {
      effects_.clear();
      flight_recorder::end_task();
      pb::Failure failure = to_failure(error);
      if (state().is_past_reduction() && !failure.fatal()) {
        failure.set_fatal(true);
        failure.mutable_message()->append("; some stages have already updated their weights");
      }
      context_.report(task_name(), attempt, std::move(failure));
    }
  }

  void receive(const pb::TaskMessage& message, const BundlePtr& bundle) {
    if (bundle)
      scopes().receive(task_.id(), message.source(), body_scope(message.scope()), *bundle);
    rule_->on(message.source(), message.signal(), message.scope(), effects_);
    emit(true);
    advance(false);
  }

  void advance(bool has_turn) {
    while (const auto firing = rule_->ready()) {
      if (!state().may_fire(task_.id())) return;
      if (credit_wait_) end_credit_wait(firing->scope);
      const int scope = body_scope(firing->scope);
      const bool has_ops = firing->runs_ops && scopes().has_ops(task_.id(), scope);
      // A turn comes once the rank's messages have gone out, which a collective may be waiting for.
      const bool takes_time = has_ops || task_.reduces() || state().has_collectives(task_.id());
      if (takes_time && !std::exchange(has_turn, false)) return ask_for_turn(firing->scope);
      state().begin_firing(task_.id(), firing->scope);
      const bool condition = has_ops && run(scope, firing->scope);
      if (task_.checks() && scope + 1 >= state().minibatch_scope())
        state().check_finite(task_.id(), /*has_run=*/task_.in_minibatch_scope());
      if (const auto next = state().end_firing(context_.tracer))
        context_.loop.request_turn({}, context_.tasks.at(*next).interceptor);
      rule_->fired(condition, effects_);
      // What is done once a step is also sent once a step.
      emit(firing->runs_ops || !task_.in_minibatch_scope());
    }
    if (context_.tracer.is_on() && !credit_wait_) begin_credit_wait();
  }

  void ask_for_turn(int scope) {
    if (std::exchange(wants_turn_, true)) return;
    context_.loop.request_turn(PriorityKey::of(task_, listed_, scope), this);
  }

  /// Returns a Cond's condition.
  bool run(int scope, int micro_step) {
    log::line(log::Level::kTrace, context_.rank, task_name(), "fires in scope ", micro_step);
    if (task_.type() == pb::Task::COND) return scopes().condition(task_.id(), scope);
    Tracer& tracer = context_.tracer;
    const int64_t begin = tracer.is_on() ? Tracer::now_ns() : 0;
    flight_recorder::begin_task(task_name(), micro_step);
    scopes().run(task_.id(), scope);
    flight_recorder::end_task();
    if (tracer.is_on()) tracer.add(pb::TraceEvent::TASK, task_name(), "", micro_step, begin);
    return false;
  }

  void begin_credit_wait() {
    if (task_.type() == pb::Task::SOURCE || task_.type() == pb::Task::COND) return;
    const std::vector<Wait> waits = rule_->waits();
    if (!waits.empty() && waits[0].for_credit) credit_wait_ = {waits[0].peer, Tracer::now_ns()};
  }

  void end_credit_wait(int scope) {
    const auto [peer, begin] = *std::exchange(credit_wait_, std::nullopt);
    context_.tracer.add(pb::TraceEvent::WAIT, task_name(), context_.tasks.at(peer).name, scope,
                        begin);
  }

  void emit(bool with_tensors) {
    for (const TaskSignal& sent : effects_.signals) {
      if (sent.is_data() && task_.commits()) state().commit();
      deliver(sent, with_tensors);
    }
    for (const int scope : effects_.done_scopes) scopes().release(task_.id(), body_scope(scope));
    if (effects_.finished) send(context_.carrier, FinishedAtom::value, attempt_);
    effects_.clear();
  }

  void deliver(const TaskSignal& sent, bool with_tensors) {
    pb::TaskMessage message;
    message.set_source(task_.id());
    message.set_target(sent.target);
    message.set_signal(sent.signal);
    message.set_scope(sent.scope);
    message.set_attempt(attempt_);
    const RankContext::Task& target = context_.tasks.at(sent.target);
    // The tasks of a rank share their scopes, so no tensor passes between them.
    if (target.interceptor) return send(target.interceptor, std::move(message), BundlePtr());
    BundlePtr bundle;
    if (with_tensors && sent.is_data()) {
      bundle = scopes().pack(task_.id(), sent.target, body_scope(sent.scope));
    }
    pb::Envelope envelope;
    *envelope.mutable_task() = std::move(message);
    send(context_.bus, int32_t{target.rank}, std::move(envelope), std::move(bundle));
  }

  RankContext& context_;
  pb::Task task_;
  int listed_;
  std::unique_ptr<FiringRule> rule_;
  Effects effects_;
  uint64_t attempt_ = 0;
  bool wants_turn_ = false;
  /// While tracing, the task whose credit this one waits for, and when the wait began.
  std::optional<std::pair<int64_t, int64_t>> credit_wait_;
};

}  // namespace

Interceptor spawn_interceptor(RankContext& context, int listed, const pb::TaskGraph& graph) {
  return context.system.actors().spawn<InterceptorActor>(&context, listed, graph);
}

}  // namespace tugline
