// What benchmarks need beside the product's own calls.

#include <ATen/record_function.h>

#include <ctime>
#include <mutex>

#include "python/bindings/messages.h"
#include "python/bindings/tensors.h"
#include "runtime/collective/channel_group.h"
#include "runtime/collective/group_ranks.h"
#include "runtime/train/planner.h"
#include "runtime/transport/identity.h"
#include "runtime/transport/peer_connector.h"
#include "tests/hooks/module.h"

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

/// One rank of a group on this machine, connected as a job's ranks are.
class BareGroup {
 public:
  BareGroup(std::string secret, bool tls) : connector_({std::move(secret), tls}) {
    connector_.listen({"127.0.0.1"}, "127.0.0.1");
  }

  py::bytes address() const {
    pb::Join node = this_node("");
    connector_.advertise(node);
    return node.SerializeAsString();
  }

  void connect(int rank, const std::vector<std::string>& addresses, bool spins) {
    pb::Connect plan;
    plan.set_rank(rank);
    plan.set_timeout_seconds(JobOptions().timeout.count());
    for (const std::string& address : addresses)
      TUGLINE_CHECK(plan.add_nodes()->ParseFromString(address), "an address does not parse");
    plan.set_replicas(plan.nodes_size());
    auto [links, transport] = connector_.connect(plan, collective_peers(plan), Doorbell(), {false});
    links_ = std::move(links);
    group_ = make_channel_group(transport, group_ranks(plan, DeviceMesh::Axis::kReplica), spins);
  }

  void all_reduce(const py::object& tensor) const {
    TUGLINE_CHECK(group_ != nullptr, "a group is not connected");
    const at::Tensor values = from_python(tensor);
    without_gil([&] { group_->all_reduce(values); });
  }

 private:
  PeerConnector connector_;
  Links links_;
  std::unique_ptr<Communicator> group_;
};

/// Each rank's `RankProgram`, if `program` is a pipeline's first.
py::list rank_programs(const py::dict& options, const py::dict& program) {
  RankCommands commands;
  const int id = Planner(to_message<pb::PipelineOptions>(options))
                     .add_program(to_message<pb::Program>(program), commands)
                     .id;
  py::list parts;
  for (const RankCommand& order : commands)
    parts.append(to_dict(order.command.install().programs().at(id)));
  return parts;
}

}  // namespace

void bind_measuring(py::module_& module) {
  module.def("rank_programs", &rank_programs);
  module.def("time_ops", &OpClock::during);
  py::class_<BareGroup>(module, "BareGroup")
      .def(py::init<std::string, bool>())
      .def("address", &BareGroup::address)
      .def("connect", &BareGroup::connect, ReleasesGil())
      .def("all_reduce", &BareGroup::all_reduce);
}

}  // namespace tugline
