// The rules that differ in a graph whose run never ends.

#include "runtime/schedule/ports.h"

namespace tugline {
namespace {

/// Such a run is never simulated, so nothing asks what it waits for.
class StandingRule : public WiredRule {
 public:
  using WiredRule::WiredRule;
  std::vector<Wait> waits() const override { return {}; }
  bool is_settled() const override { return true; }
};

class StandingSource final : public StandingRule {
 public:
  using StandingRule::StandingRule;

  void on(int64_t sender, pb::Signal signal, int scope, Effects& effects) override {
    if (signal != pb::START) return static_cast<void>(count(sender, signal, scope));
    for (Port& port : outputs_) send(port, scope, effects);
  }
};

class StandingSink final : public StandingRule {
 public:
  using StandingRule::StandingRule;

  void on(int64_t sender, pb::Signal signal, int scope, Effects& effects) override {
    consume(count(sender, signal, scope), effects);
  }
};

/// It has one way in, whose credits bound the scopes in the loop. So its own edges need none.
class StandingCond final : public StandingRule {
 public:
  using StandingRule::StandingRule;

  void reset() override {
    StandingRule::reset();
    to_read_.clear();
  }

  void on(int64_t sender, pb::Signal signal, int scope, Effects& effects) override {
    Port& port = count(sender, signal, scope);
    if (signal == pb::DATA_IS_USELESS) return;
    port.depend == pb::Edge::LOOP ? consume(port, effects) : port.tokens.pop_front();
    to_read_.push_back(scope);
  }

  std::optional<Firing> ready() const override {
    return to_read_.empty() ? std::nullopt : std::optional(Firing{to_read_.front()});
  }

  void fired(bool goes_on, Effects& effects) override {
    const int scope = to_read_.front();
    to_read_.pop_front();
    for (Port& port : outputs_) {
      if (goes_on == (port.depend != pb::Edge::STOP_LOOP))
        send(port, scope, effects, goes_on ? pb::START_LOOP : pb::DATA_IS_READY);
    }
    if (goes_on) return;
    const Port& way_in = *std::ranges::find(inputs_, pb::Edge::NORMAL, &Port::depend);
    effects.notices.push_back({way_in.peer, pb::DATA_IS_USELESS, scope});
    effects.done_scopes.push_back(scope);
  }

 private:
  std::deque<int> to_read_;
};

}  // namespace

std::unique_ptr<FiringRule> make_standing_rule(const pb::Task& task, const pb::TaskGraph& graph) {
  if (task.type() == pb::Task::SOURCE) return std::make_unique<StandingSource>(task, graph);
  if (task.type() == pb::Task::SINK) return std::make_unique<StandingSink>(task, graph);
  return task.type() == pb::Task::COND ? std::make_unique<StandingCond>(task, graph) : nullptr;
}

}  // namespace tugline
