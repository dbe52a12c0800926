#include <deque>
#include <map>

#include "python/bindings/messages.h"
#include "python/bindings/module.h"
#include "python/bindings/tensors.h"
#include "runtime/compiler/passes/matrix_readers.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/exec/executor.h"
#include "runtime/kernels/kv_cache.h"
#include "runtime/kernels/library.h"
#include "runtime/kernels/quantize.h"
#include "runtime/serving/export_file.h"

namespace tugline {
namespace {

/// The `past`, `count` and `blocks` of each chunk of a paged decoder's batch.
using Chunks = std::vector<std::tuple<int64_t, int64_t, std::vector<int32_t>>>;

py::list run_forward(const py::dict& fields, const py::dict& weights, const py::list& feeds,
                     const Chunks& chunks) {
  auto program = to_message<pb::Program>(fields);
  run_passes(PassPhase::kCleanUp, program);
  const auto named = to_named_tensors(weights);
  State state(named.begin(), named.end());
  const std::vector<at::Tensor> tensors = to_tensors(feeds);
  std::vector<PagedChunk> paged;
  for (const auto& [past, count, blocks] : chunks) paged.push_back({past, count, blocks});
  return to_list(without_gil([&] {
    const std::atomic<bool> never = false;
    KvCache cache(INT32_MAX);
    const PagedBatch batch(cache, std::move(paged));
    return make_executor(as_one_body(program), state)->run_once(tensors, {}, never);
  }));
}

/// For each weight that only matmuls and embeddings read, whether it is [..., depth, columns], and
/// whether an embedding reads it.
std::map<std::string, std::pair<bool, bool>> find_matrices(const py::dict& fields) {
  auto model = to_message<pb::ExportedModel>(fields);
  std::deque<ir::Graph> graphs;
  std::vector<const ir::Graph*> pointers;
  for (pb::Program* program : programs_of(model)) {
    run_passes(PassPhase::kCleanUp, *program);
    pointers.push_back(&graphs.emplace_back(*program));
  }
  std::map<std::string, std::pair<bool, bool>> matrices;
  for (const auto& [name, matrix] : find_matrix_readers(pointers)) {
    auto looks_up = [&](const auto& reader) {
      return is_embedding(graphs[reader.graph].op(reader.op));
    };
    matrices[name] = {matrix.is_transposed, std::ranges::any_of(matrix.readers, looks_up)};
  }
  return matrices;
}

py::list quantize_matrix(const py::handle& matrix, bool to_int4) {
  const at::Tensor floats = from_python(matrix);
  const EncodedMatrix result = without_gil(
      [&] { return quantize(floats, to_int4 ? cpu::Encoding::kInt4 : cpu::Encoding::kInt8); });
  return to_list({result.values, result.scales});
}

}  // namespace

void bind_export(py::module_& module) {
  module.attr("EXPORT_FILE_NAME") = kExportFileName;
  module.attr("SCALES_SUFFIX") = kScalesSuffix;
  module.def("find_matrices", &find_matrices);
  module.def("quantize", &quantize_matrix, py::arg("matrix"), py::kw_only(), py::arg("to_int4"));
  module.def("to_export_file", [](const py::dict& fields) {
    auto model = to_message<pb::ExportedModel>(fields);
    for (pb::Program* program : programs_of(model)) run_passes(PassPhase::kCleanUp, *program);
    return py::bytes(to_export_file(std::move(model)));
  });
  module.def("from_export_file",
             [](const std::string& bytes) { return to_dict(from_export_file(bytes)); });
  module.def("register_kernels", &register_kernels);
  module.def("run_forward", &run_forward, py::arg("program"), py::arg("state"), py::arg("feeds"),
             py::arg("chunks") = Chunks());
}

}  // namespace tugline
