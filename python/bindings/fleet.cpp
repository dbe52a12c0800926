#include "actors/fleet_executor.h"
#include "python/bindings/messages.h"
#include "python/bindings/module.h"
#include "python/bindings/tensors.h"
#include "runtime/base/error.h"
#include "runtime/graphs/declared_graph.h"
#include "runtime/graphs/linked_graph.h"

namespace tugline {
namespace {

using ExecutorPtr = std::unique_ptr<FleetExecutor, DeleteWithoutGil>;
using MicroScopes = std::vector<std::shared_ptr<Scope>>;

pb::FleetDescriptor to_descriptor(const py::object& given) {
  if (py::isinstance<py::dict>(given)) return to_message<pb::FleetDescriptor>(given);
  pb::FleetDescriptor descriptor;
  if (!descriptor.ParseFromString(given.cast<std::string>())) {
    throw Error(pb::Failure::CONFIG, "the bytes are not a serialised FleetExecutor descriptor");
  }
  return descriptor;
}

void bind_task_node(py::module_& module) {
  py::class_<TaskNode>(module, "TaskNode")
      .def(py::init<std::optional<Program>, int, int, int, std::optional<int64_t>>())
      .def(py::init([](int role, const std::vector<std::pair<Program, int>>& pairs, int rank,
                       int64_t id, int max_run_times, int max_slot_nums) {
        std::vector<ProgramOp> ops;
        ops.reserve(pairs.size());
        for (const auto& [program, index] : pairs) ops.push_back({program, index});
        return TaskNode(role, ops, rank, id, max_run_times, max_slot_nums);
      }))
      .def("task_id", &TaskNode::task_id)
      .def("rank", &TaskNode::rank)
      .def("role", &TaskNode::role)
      .def("max_run_times", &TaskNode::max_run_times)
      .def("max_slot_nums", &TaskNode::max_slot_nums)
      .def("add_upstream_task",
           [](TaskNode& self, int64_t id, int buffer_size, int depend) {
             return self.add_upstream_task(id, buffer_size, static_cast<pb::Edge::Depend>(depend));
           })
      .def("add_downstream_task",
           [](TaskNode& self, int64_t id, int buffer_size, int depend) {
             return self.add_downstream_task(id, buffer_size,
                                             static_cast<pb::Edge::Depend>(depend));
           })
      .def("init", &TaskNode::init)
      .def("set_type", &TaskNode::set_type)
      .def("set_program", &TaskNode::set_program)
      .def("set_run_per_steps", &TaskNode::set_run_per_steps)
      .def("set_run_at_offset", &TaskNode::set_run_at_offset)
      .def("set_reply_up_per_steps", &TaskNode::set_reply_up_per_steps)
      .def("set_send_down_per_steps", &TaskNode::set_send_down_per_steps)
      .def("set_cond_var_name", &TaskNode::set_cond_var_name)
      .def("set_sent_variables", &TaskNode::set_sent_variables)
      .def("set_name", &TaskNode::set_name)
      .def("set_priority", &TaskNode::set_priority);
}

}  // namespace

void bind_fleet(py::module_& module) {
  bind_task_node(module);
  module.def("estimate_graph", [](const std::vector<TaskNode>& nodes, int micro_steps, int ranks,
                                  const Names& root_variables) {
    const std::vector specs{carrier_spec(micro_steps, nodes, {}, root_variables)};
    return to_dict(LinkedGraph(specs, ranks > 0 ? ranks : ranks_named_by(specs[0])).estimate());
  });

  py::class_<FleetExecutor, ExecutorPtr>(module, "FleetExecutor")
      .def(py::init([](const py::object& descriptor, const py::dict& fields) {
        return ExecutorPtr(new FleetExecutor(to_descriptor(descriptor), to_job_options(fields)));
      }))
      .def(
          "init",
          [](FleetExecutor& self, const std::string& carrier, const std::optional<Program>& program,
             const std::shared_ptr<Scope>& scope, std::optional<int> gpu, int micro_steps,
             const std::vector<TaskNode>& nodes, const std::map<int64_t, int>& ranks,
             const Names& root_variables, const MicroScopes& micro_scopes) {
            const c10::Device place =
                gpu ? c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(*gpu)) : c10::kCPU;
            self.init(carrier, program, scope, place, micro_steps, nodes, ranks, root_variables,
                      micro_scopes);
          },
          ReleasesGil())
      .def("run",
           [](FleetExecutor& self, const std::string& carrier, const std::vector<py::dict>& objects,
              const Names& fetch) {
             std::vector<NamedTensors> feed(objects.size());
             std::ranges::transform(objects, feed.begin(), to_named_tensors);
             py::list results;
             for (const auto& values : without_gil([&] { return self.run(carrier, feed, fetch); }))
               results.append(to_list(values));
             return results;
           })
      .def("nodes", [](const FleetExecutor& self) { return to_list(self.nodes()); })
      .def("begin_trace", &FleetExecutor::begin_trace)
      .def("end_trace", &FleetExecutor::end_trace)
      .def("close", &FleetExecutor::close, ReleasesGil());
}

}  // namespace tugline
