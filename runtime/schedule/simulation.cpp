#include "runtime/schedule/simulation.h"

#include <algorithm>
#include <limits>

namespace tugline {

Simulation::Simulation(const pb::TaskGraph& graph, std::vector<double> seconds)
    : graph_(graph), seconds_(std::move(seconds)) {
  seconds_.resize(graph.tasks_size());
  for (const pb::Task& task : graph.tasks()) {
    indices_[task.id()] = static_cast<int>(tasks_.size());
    tasks_.push_back({FiringRule::make(task, graph)});
    ranks_.resize(std::max<size_t>(ranks_.size(), task.rank() + 1));
  }
}

double Simulation::run(const Observer& observe) {
  observe_ = observe;
  for (int i = 0; i < graph_.tasks_size(); ++i) {
    const pb::Task& task = graph_.tasks(i);
    if (task.type() == pb::Task::SOURCE)
      queue_.emplace_back(i, TaskSignal{task.id(), pb::START, 0});
  }
  constexpr double kNever = std::numeric_limits<double>::infinity();
  while (true) {
    deliver_all();
    double next = kNever;
    for (auto& [waiting, running] : ranks_) {
      if (!running && !waiting.empty()) {
        const int task = waiting.extract(waiting.begin()).value().listed;
        running = {task, *tasks_[task].rule->ready(), now_, now_ + seconds_[task]};
      }
      if (running) next = std::min(next, running->end);
    }
    if (next == kNever) return now_;
    now_ = next;
    for (Rank& rank : ranks_) {
      if (!rank.running || rank.running->end > now_) continue;
      const Event event = *std::exchange(rank.running, std::nullopt);
      fire(event);
      tasks_[event.task].is_queued = false;
      advance(event.task);
    }
  }
}

bool Simulation::has_settled() const {
  return std::ranges::all_of(tasks_, [](const Task& task) { return task.rule->is_settled(); });
}

void Simulation::deliver_all() {
  for (; !queue_.empty(); queue_.pop_front()) {
    const auto [sender, sent] = queue_.front();
    const int target = indices_.at(sent.target);
    if (graph_.tasks(target).type() == pb::Task::SINK) ++tasks_[sender].messages_to_sink;
    tasks_[target].rule->on(graph_.tasks(sender).id(), sent.signal, sent.scope, effects_);
    post(target);
    advance(target);
  }
}

void Simulation::advance(int task) {
  while (!tasks_[task].is_queued) {
    const auto firing = tasks_[task].rule->ready();
    if (!firing) return;
    if (firing->runs_ops && seconds_[task] > 0) {
      const pb::Task& described = graph_.tasks(task);
      ranks_[described.rank()].waiting.insert(PriorityKey::of(described, task, firing->scope));
      tasks_[task].is_queued = true;
    } else {
      fire({task, *firing, now_, now_});
    }
  }
}

void Simulation::fire(const Event& event) {
  Task& task = tasks_[event.task];
  const bool continues = graph_.tasks(event.task).type() == pb::Task::COND &&
                         task.scopes_in_loop.insert(event.firing.scope).second;
  if (!continues) task.scopes_in_loop.erase(event.firing.scope);
  ++task.firings;
  task.rule->fired(continues, effects_);
  post(event.task);
  if (observe_) observe_(event);
}

void Simulation::post(int sender) {
  for (const TaskSignal& sent : effects_.signals) queue_.emplace_back(sender, sent);
  effects_.clear();
}

}  // namespace tugline
