#include <algorithm>

#include "runtime/compiler/passes/passes.h"
#include "runtime/exec/constants.h"
#include "runtime/exec/operators.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/portable.h"

namespace tugline {
namespace {

class Retargeter {
 public:
  Retargeter(ir::MutableGraph& graph, const pb::Extensions& extensions, c10::Device device)
      : graph_(graph), extensions_(extensions), device_(device), for_cuda_(graph.is_for_cuda()) {}

  /// Sizes and the arithmetic on them stay on the host by themselves, and need no mark.
  void run() && {
    for (pb::Op& op : graph_.ops()) visit(op);
    for (int i = 0; i < graph_.variables().size(); ++i) {
      const bool is_for_host = graph_[i].kind() == pb::Variable::CONSTANT &&
                               read_by_host_.contains(i) && !read_by_device_.contains(i);
      if (is_for_host || graph_[i].name() == kHyperparameters)
        graph_.variable(i).set_device(pb::Variable::HOST);
    }
  }

 private:
  void visit(pb::Op& op) {
    for (pb::Block& block : *op.mutable_blocks()) {
      for (pb::Op& inner : *block.mutable_ops()) visit(inner);
    }
    if (!op.blocks().empty()) return;
    // CUDA has these norms too, and a capture for CUDA has recorded the dtypes of its results.
    const bool is_native = for_cuda_ && op.type().starts_with("aten::native_");
    if (const char* portable = portable_op(op.type()); portable && !is_native)
      op.set_type(portable);
    allow_other_strides(op);
    const std::optional<c10::OperatorHandle> handle = operator_of(op);
    if (!handle) return;
    const bool is_on_host = is_host_only(*handle) || op.type() == ir::kGuardOp;
    for (const int input : inputs_of(op)) {
      auto is_it = [&](const pb::Value& each) { return ir::Var(each).index == input; };
      // A callback's tensors are in a list, and its other arguments are pickles.
      const bool is_pickle =
          op.type() == ir::kCallOnGpuOp && std::ranges::any_of(op.arguments(), is_it);
      (is_on_host || is_pickle ? read_by_host_ : read_by_device_).insert(input);
    }
    if (!is_on_host) set_device_arguments(op, handle->schema());
  }

  /// If the op has no matching operator, the executor reports it later.
  std::optional<c10::OperatorHandle> operator_of(const pb::Op& op) const {
    try {
      const c10::OperatorHandle handle = find_operator(op.type(), extensions_);
      if (std::ssize(handle.schema().arguments()) == op.arguments_size()) return handle;
    } catch (const std::exception&) {
      return std::nullopt;
    }
    return std::nullopt;
  }

  void set_device_arguments(pb::Op& op, const c10::FunctionSchema& schema) const {
    const auto& parameters = schema.arguments();
    auto is_a = [](const c10::Argument& parameter, c10::TypeKind kind) {
      return without_optional(parameter.type())->kind() == kind;
    };
    // Without a device argument, other ops follow their input, and a scalar stays on the host.
    const bool is_factory = op.type() != "aten::scalar_tensor" &&
                            std::ranges::none_of(parameters, [&](const c10::Argument& parameter) {
                              return is_a(parameter, c10::TypeKind::TensorType);
                            });
    for (int i = 0; i < op.arguments_size(); ++i) {
      pb::Value& argument = *op.mutable_arguments(i);
      if (parameters[i].name() == "pin_memory") argument.Clear();
      if (!is_a(parameters[i], c10::TypeKind::DeviceObjType)) continue;
      const bool is_cpu = argument.has_device() && c10::Device(argument.device()).is_cpu();
      if (is_cpu || (!argument.has_device() && is_factory)) argument.set_device(device_.str());
    }
  }

  /// A GPU's kernel may choose other strides for its result. The executor restores the captured
  /// ones, but a variable with a dynamic dimension has none, so a view of it may need a copy.
  void allow_other_strides(pb::Op& op) const {
    if (!has_trait(op, ir::kReshape)) return;
    const pb::Value& viewed = op.arguments(0);
    if (graph_[viewed].strides_size() != graph_[viewed].sizes_size() && !graph_.is_written(viewed))
      op.set_type("aten::reshape");
  }

  ir::MutableGraph& graph_;
  const pb::Extensions& extensions_;
  c10::Device device_;
  bool for_cuda_;
  std::set<int> read_by_host_;
  std::set<int> read_by_device_;
};

}  // namespace

void retarget(Module& module) {
  for (size_t i = 0; i < module.programs().size(); ++i) {
    pb::RankProgram& program = module.programs()[i];
    program.set_device(module.options().device.str());
    Retargeter(module.graphs()[i], program.extensions(), module.options().device).run();
  }
}

}  // namespace tugline
