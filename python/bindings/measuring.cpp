// What benchmarks need beside the product's own calls.

#include <ATen/record_function.h>

#include <ctime>
#include <mutex>

#include "python/bindings/messages.h"
#include "python/bindings/module.h"
#include "runtime/pipeline/planner.h"

namespace tugline {
namespace {

/// The CPU time of each outermost op that another thread of this process runs.
class OpClock {
 public:
  using Times = std::vector<std::pair<std::string, double>>;

  static Times during(const py::function& work) {
    is_caller_ = true;
    const at::CallbackHandle handle = at::addGlobalCallback(at::RecordFunctionCallback(begin, end));
    const std::shared_ptr<void> remove(nullptr, [&](void*) { at::removeCallback(handle); });
    work();
    const std::lock_guard lock(mutex_);
    return std::exchange(times_, {});
  }

 private:
  static double now() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  }

  static std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction& /*op*/) {
    if (depth_++ == 0) began_ = now();
    return nullptr;
  }

  static void end(const at::RecordFunction& op, at::ObserverContext* /*context*/) {
    if (--depth_ > 0 || is_caller_) return;
    Times::value_type entry;
    entry.second = now() - began_;
    entry.first = op.name();
    const std::lock_guard lock(mutex_);
    times_.push_back(std::move(entry));
  }

  static inline thread_local bool is_caller_ = false;
  static inline thread_local int depth_ = 0;
  static inline thread_local double began_ = 0;
  static inline std::mutex mutex_;
  static inline Times times_;
};

/// Each rank's `RankProgram`, if `program` is a pipeline's first.
py::list rank_programs(const py::dict& options, const py::dict& program) {
  Orders orders;
  const int id = Planner(to_message<pb::PipelineOptions>(options))
                     .add_program(to_message<pb::Program>(program), orders)
                     .id;
  py::list parts;
  for (const Order& order : orders)
    parts.append(to_dict(order.command.install().programs().at(id)));
  return parts;
}

}  // namespace

void bind_measuring(py::module_& module) {
  module.def("rank_programs", &rank_programs);
  module.def("time_ops", &OpClock::during);
}

}  // namespace tugline
