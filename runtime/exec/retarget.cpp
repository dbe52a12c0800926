#include "runtime/exec/retarget.h"

#include <algorithm>

#include "runtime/exec/constants.h"
#include "runtime/exec/operators.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/kernels/portable.h"

namespace tugline {
namespace {

class Retargeter {
 public:
  Retargeter(pb::RankProgram& program, c10::Device device) : program_(program), device_(device) {}

  std::set<int> run() && {
    for (const pb::Body& body : program_.bodies())
      add_written_storages(body.ops(), program_.variables(), written_);
    for (pb::Body& body : *program_.mutable_bodies()) {
      visit(*body.mutable_ops());
      step_together(*body.mutable_ops());
    }
    std::set<int> on_host;
    for (int i = 0; i < program_.variables_size(); ++i) {
      const pb::Variable& variable = program_.variables(i);
      const bool is_for_host = variable.kind() == pb::Variable::CONSTANT &&
                               read_by_host_.contains(i) && !read_by_device_.contains(i);
      if (is_for_host || variable.name() == kHyperparameters) on_host.insert(i);
    }
    return on_host;
  }

 private:
  void visit(Ops& ops) {
    for (pb::Op& op : ops) {
      for (pb::Block& block : *op.mutable_blocks()) visit(*block.mutable_ops());
      if (!op.blocks().empty()) continue;
      // The GPU has the norms too, and then their results have the dtypes that were captured.
      const bool is_native = program_.for_cuda() && op.type().starts_with("aten::native_");
      if (const char* twin = portable_twin(op.type()); twin && !is_native) op.set_type(twin);
      allow_other_strides(op);
      const std::optional<c10::OperatorHandle> handle = operator_of(op);
      if (!handle) continue;
      const bool is_on_host = needs_the_host(*handle) || op.type() == "tugline::guard";
      for (const int input : inputs_of(op)) {
        auto is_it = [&](const pb::Value& each) {
          return each.has_variable() && each.variable() == input;
        };
        // A callback's tensors are in a list, and its other arguments are pickles.
        const bool is_pickle =
            op.type() == kCallOnGpuOp && std::ranges::any_of(op.arguments(), is_it);
        (is_on_host || is_pickle ? read_by_host_ : read_by_device_).insert(input);
      }
      if (!is_on_host) name_the_device(op, handle->schema());
    }
  }

  /// The executor says what is wrong with an op that has none.
  std::optional<c10::OperatorHandle> operator_of(const pb::Op& op) const {
    try {
      const c10::OperatorHandle handle = find_operator(op.type(), program_.extensions());
      if (std::ssize(handle.schema().arguments()) == op.arguments_size()) return handle;
    } catch (const std::exception&) {
      return std::nullopt;
    }
    return std::nullopt;
  }

  void name_the_device(pb::Op& op, const c10::FunctionSchema& schema) const {
    const auto& parameters = schema.arguments();
    auto is_a = [](const c10::Argument& parameter, c10::TypeKind kind) {
      return without_optional(parameter.type())->kind() == kind;
    };
    // Without a device, other ops follow their tensor, and a number stays on the host.
    const bool makes_from_nothing =
        op.type() != "aten::scalar_tensor" &&
        std::ranges::none_of(parameters, [&](const c10::Argument& parameter) {
          return is_a(parameter, c10::TypeKind::TensorType);
        });
    for (int i = 0; i < op.arguments_size(); ++i) {
      pb::Value& argument = *op.mutable_arguments(i);
      if (parameters[i].name() == "pin_memory") argument.Clear();
      if (!is_a(parameters[i], c10::TypeKind::DeviceObjType)) continue;
      const bool is_cpu = argument.has_device() && c10::Device(argument.device()).is_cpu();
      if (is_cpu || (!argument.has_device() && makes_from_nothing))
        argument.set_device(device_.str());
    }
  }

  /// A GPU's kernel may lay its result out otherwise. The executor restores the captured strides,
  /// but a variable whose sizes vary has none, and may need a copy where the CPU had a view.
  void allow_other_strides(pb::Op& op) const {
    if (op.type() != "aten::view" && op.type() != "aten::_unsafe_view") return;
    const pb::Variable& viewed = program_.variables(op.arguments(0).variable());
    if (viewed.strides_size() != viewed.sizes_size() && !written_.contains(viewed.storage()))
      op.set_type("aten::reshape");
  }

  pb::RankProgram& program_;
  c10::Device device_;
  std::set<int> written_;
  std::set<int> read_by_host_;
  std::set<int> read_by_device_;
};

}  // namespace

std::set<int> retarget(pb::RankProgram& program, c10::Device device) {
  return Retargeter(program, device).run();
}

}  // namespace tugline
