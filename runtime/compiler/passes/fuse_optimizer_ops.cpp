#include <map>
#include <optional>

#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/optimizers.h"

namespace tugline {
namespace {

/// The multi-tensor form of an op for one parameter, with lists that hold only that parameter.
std::optional<pb::Op> as_multi_tensor(const pb::Op& single) {
  static const std::map<std::string, std::string> kTypes{
      {ir::kZeroGradientOp, ir::kMultiTensorZeroGradientOp},
      {schema_of(pb::Optimizer::SGD).op_type, ir::kMultiTensorSgdOp},
      {schema_of(pb::Optimizer::ADAM).op_type, ir::kMultiTensorAdamOp}};
  const auto type = kTypes.find(single.type());
  if (type == kTypes.end()) return std::nullopt;
  pb::Op op = single;
  op.set_type(type->second);
  op.clear_module();
  for (const int i : {0, 1})
    *op.mutable_arguments(i)->mutable_list()->add_items() = single.arguments(i);
  if (single.type() != ir::kZeroGradientOp) op.mutable_arguments()->RemoveLast();
  return op;
}

bool is_same_group(const pb::Op& first, const pb::Op& second) {
  constexpr int kState = 2;
  constexpr int kHyperparameters = 3;
  constexpr int kGroup = 4;
  if (first.type() != second.type()) return false;
  if (first.arguments_size() <= kGroup) return true;
  // A master weight is one more entry.
  auto entries = [](const pb::Op& op) {
    return op.arguments(kState).list().items_size() / op.arguments(0).list().items_size();
  };
  return entries(first) == entries(second) &&
         first.arguments(kHyperparameters).variable() ==
             second.arguments(kHyperparameters).variable() &&
         first.arguments(kGroup).integer() == second.arguments(kGroup).integer();
}

void merge_optimizer_ops(Ops& ops) {
  std::vector<bool> is_merged(ops.size());
  pb::Op* open = nullptr;
  for (int i = 0; i < ops.size(); ++i) {
    // An update that may be skipped is in a block, and must round as the others do.
    for (pb::Block& block : *ops[i].mutable_blocks()) merge_optimizer_ops(*block.mutable_ops());
    std::optional<pb::Op> op = as_multi_tensor(ops[i]);
    if (!op || open == nullptr || !is_same_group(*open, *op)) {
      open = op ? &(ops[i] = std::move(*op)) : nullptr;
      continue;
    }
    for (int a = 0; a < op->arguments_size() && op->arguments(a).has_list(); ++a)
      open->mutable_arguments(a)->mutable_list()->MergeFrom(op->arguments(a).list());
    open->mutable_writes()->MergeFrom(op->writes());
    is_merged[i] = true;
  }
  erase_ops(ops, is_merged);
}

}  // namespace

void fuse_optimizer_ops(Module& module) {
  for (pb::RankProgram& program : module.programs()) {
    for (pb::Body& body : *program.mutable_bodies()) merge_optimizer_ops(*body.mutable_ops());
  }
}

}  // namespace tugline
