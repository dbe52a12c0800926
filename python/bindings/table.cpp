#include "python/bindings/messages.h"
#include "python/bindings/parameter_server_job.h"
#include "python/bindings/tensors.h"
#include "runtime/sparse/rows.h"
#include "runtime/sparse/table_client.h"

namespace tugline {
namespace {

/// `_core.Table`. Python keeps its job's handle alive.
struct TableHandle {
  template <class Work>
  auto with_client(const Work& work) const {
    return server->with_rpc([&](RpcRouter& rpc) { return work(TableClient(rpc, spec)); });
  }

  const ParameterServerHandle* server;
  pb::TableSpec spec;
};

TableHandle open_table(const ParameterServerHandle& server, const py::dict& fields,
                       const std::vector<int>& ranks) {
  const auto options = to_message<pb::TableOptions>(fields);
  return {&server, server.with_rpc([&](RpcRouter& rpc) {
            return pb::TableSpec(TableClient::open(rpc, options, ranks).spec());
          })};
}

}  // namespace

void bind_table(py::module_& module) {
  using Client = const TableClient&;
  py::class_<TableHandle>(module, "Table")
      .def(py::init(&open_table), py::keep_alive<1, 2>())
      .def(
          "on_server",
          [](const TableHandle& self, const ParameterServerHandle& server) {
            return TableHandle{&server, self.spec};
          },
          py::keep_alive<0, 2>())
      .def("place", [](const TableHandle& self) { return to_dict(self.spec); })
      .def("widths",
           [](const TableHandle& self) {
             const RowShape shape = row_shape(self.spec.options());
             return std::pair(shape.stored, shape.visible);
           })
      .def("pull",
           [](const TableHandle& self, const py::handle& given, const std::string& name) {
             TableClient::Unknown unknown{};
             TUGLINE_CHECK(pb::PullRows::Unknown_Parse(name, &unknown), "no pull '", name, "'");
             const at::Tensor keys = from_python(given);
             return to_python(
                 self.with_client([&](Client table) { return table.pull(keys, unknown); }));
           })
      .def("push",
           [](const TableHandle& self, const py::handle& keys, const py::handle& gradients) {
             const std::pair given(from_python(keys), from_python(gradients));
             self.with_client([&](Client table) { table.push(given.first, given.second); });
           })
      .def("dump",
           [](const TableHandle& self, int shard, const py::dict& fields) {
             const auto wanted = to_message<pb::DumpRows>(fields);
             const DumpedRows dumped =
                 self.with_client([&](Client table) { return table.dump(shard, wanted); });
             return py::make_tuple(to_list(dumped.columns), dumped.next);
           })
      .def("mark_saved",
           [](const TableHandle& self) {
             self.with_client([](Client table) { table.mark_saved(); });
           })
      .def("restore",
           [](const TableHandle& self, const py::list& given) {
             const std::vector<at::Tensor> dumped = to_tensors(given);
             self.with_client([&](Client table) { table.restore(dumped); });
           })
      .def("size",
           [](const TableHandle& self) {
             return to_dict(self.with_client([](Client table) { return table.size(); }));
           })
      .def("shrink",
           [](const TableHandle& self, const py::dict& fields) {
             const auto rules = to_message<pb::TableOptions>(fields);
             return self.with_client([&](Client table) { return table.shrink(rules); });
           })
      .def("close",
           [](const TableHandle& self) { self.with_client([](Client table) { table.close(); }); });
}

}  // namespace tugline
