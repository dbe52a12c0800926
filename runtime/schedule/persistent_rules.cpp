// The firing rules that differ in a persistent graph, whose one run never ends, as in serving.

#include "runtime/schedule/ports.h"

namespace tugline {
namespace {

/// Such a run is never simulated, so nothing asks what it waits for.
class PersistentRule : public RuleWithPorts {
 public:
  using RuleWithPorts::RuleWithPorts;
  std::vector<Wait> waits() const override { return {}; }
  bool is_settled() const override { return true; }
};

class PersistentSource final : public PersistentRule {
 public:
  using PersistentRule::PersistentRule;

  void on(int64_t sender, pb::Signal signal, int scope, Effects& effects) override {
    if (signal != pb::START) return static_cast<void>(count(sender, signal, scope));
    for (Port& port : outputs_) send(port, scope, effects);
  }
};

class PersistentSink final : public PersistentRule {
 public:
  using PersistentRule::PersistentRule;

  void on(int64_t sender, pb::Signal signal, int scope, Effects& effects) override {
    consume(count(sender, signal, scope), effects);
  }
};

/// It has one input, whose credits limit the scopes in the loop, so its outputs need no limit.
class PersistentCond final : public PersistentRule {
 public:
  using PersistentRule::PersistentRule;

  void reset() override {
    PersistentRule::reset();
    to_read_.clear();
  }

  void on(int64_t sender, pb::Signal signal, int scope, Effects& effects) override {
    Port& port = count(sender, signal, scope);
    if (signal == pb::DATA_IS_USELESS) return;
    port.depend == pb::Edge::LOOP ? consume(port, effects) : port.messages.pop_front();
    to_read_.push_back(scope);
  }

  std::optional<Firing> ready() const override {
    return to_read_.empty() ? std::nullopt : std::optional(Firing{to_read_.front()});
  }

  void fired(bool continues, Effects& effects) override {
    const int scope = to_read_.front();
    to_read_.pop_front();
    for (Port& port : outputs_) {
      if (continues == (port.depend != pb::Edge::STOP_LOOP))
        send(port, scope, effects, continues ? pb::START_LOOP : pb::DATA_IS_READY);
    }
    if (continues) return;
    const Port& way_in = *std::ranges::find(inputs_, pb::Edge::NORMAL, &Port::depend);
    effects.signals.push_back({way_in.peer, pb::DATA_IS_USELESS, scope});
    effects.done_scopes.push_back(scope);
  }

 private:
  std::deque<int> to_read_;
};

}  // namespace

std::unique_ptr<FiringRule> make_persistent_rule(const pb::Task& task, const pb::TaskGraph& graph) {
  if (task.type() == pb::Task::SOURCE) return std::make_unique<PersistentSource>(task, graph);
  if (task.type() == pb::Task::SINK) return std::make_unique<PersistentSink>(task, graph);
  return task.type() == pb::Task::COND ? std::make_unique<PersistentCond>(task, graph) : nullptr;
}

}  // namespace tugline
