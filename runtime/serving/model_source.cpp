#include "runtime/serving/model_source.h"

#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/ir/ops.h"
#include "runtime/serving/export_file.h"
#include "runtime/tensor/layout.h"
#include "runtime/tensor/stored.h"

namespace tugline {
namespace {

// This bounds program.pb. The weights are in other files.
constexpr uintmax_t kMaxExportBytes = uintmax_t{1024} << 20;

pb::TensorSpec spec_of(const pb::Variable& variable) {
  pb::TensorSpec spec;
  spec.set_name(variable.name());
  spec.set_dtype(variable.dtype());
  for (const int64_t size : variable.sizes()) spec.add_sizes()->set_fixed(size);
  return spec;
}

}  // namespace

pb::ExportedModel read_exported(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kExportFileName;
  try {
    std::error_code problem;
    if (const auto bytes = file_size(path, problem); !problem && bytes > kMaxExportBytes)
      throw Error(pb::Failure::CONFIG, "it is over the limit of ", kMaxExportBytes >> 20, " MiB");
    return from_export_file(read_file(path));
  } catch (const std::exception& error) {
    std::error_code ignored;
    const char* hint =
        exists(path, ignored) ? "" : "; model_dir must be a folder from tugline.export";
    throw Error(pb::Failure::CONFIG, "cannot load ", path.string(), ": ", brief_message(error),
                hint);
  }
}

pb::ExportedModel as_exported(const Program& program) {
  pb::ExportedModel model;
  pb::Program& forward = *model.add_variants()->mutable_program() = program.description();
  std::vector<bool> is_dropped;
  std::vector<bool> is_made(forward.variables_size());
  int position = 0;
  for (pb::Op& op : *forward.mutable_ops()) {
    is_dropped.push_back(op.role() != pb::FORWARD);
    if (is_dropped.back()) continue;
    op.set_position(position++);
    for (const int output : outputs_of(op)) is_made[output] = true;
  }
  erase_ops(*forward.mutable_ops(), is_dropped);
  for (const int feed : forward.feeds()) *model.add_inputs() = spec_of(forward.variables(feed));
  for (const int fetch : forward.fetches())
    *model.add_outputs() = spec_of(forward.variables(fetch));
  if (model.inputs().empty() || model.outputs().empty()) {
    throw Error(pb::Failure::CONFIG, "program_desc has no ",
                model.inputs().empty() ? "inputs" : "outputs",
                "; make it with Program.from_function or tugline.capture");
  }
  for (const int feed : forward.feeds()) is_made[feed] = true;
  std::vector<int> needed(forward.fetches().begin(), forward.fetches().end());
  for (const pb::Op& op : forward.ops())
    std::ranges::copy(inputs_of(op), std::back_inserter(needed));
  for (const int index : needed) {
    if (is_made[index] || forward.variables(index).kind() != pb::Variable::TEMPORARY) continue;
    throw Error(pb::Failure::CONFIG, "program_desc needs '", forward.variables(index).name(),
                "', which its forward ops do not make; give a whole program, and not a part");
  }
  return model;
}

at::Tensor weight_from(const Scope& scope, const pb::WantedWeight& wanted) {
  const at::Tensor whole = scope.find(wanted.whole().name());
  if (!whole.defined()) {
    throw Error(pb::Failure::CONFIG, "the scope lacks '", wanted.whole().name(),
                "'; begin with program_desc.new_scope()");
  }
  check_fits(whole, wanted.whole());
  return wanted.has_slice() ? slice_of(whole, wanted.slice())
                            : with_captured_layout(whole, wanted.whole(), false);
}

}  // namespace tugline
