#include "runtime/exec/operators.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/exec/extensions.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/library.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"

namespace tugline {
namespace {

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

bool is_written(const c10::Argument& parameter) {
  const c10::AliasInfo* alias = parameter.alias_info();
  return alias != nullptr && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(),
                                                                      &c10::AliasInfo::isWrite));
}

}  // namespace

c10::OperatorHandle find_operator(const std::string& type, const pb::Extensions& extensions) {
  register_kernels();
  const size_t dot = type.find('.');
  const c10::OperatorName name(type.substr(0, dot),
                               dot == std::string::npos ? "" : type.substr(dot + 1));
  if (const auto handle = c10::Dispatcher::singleton().findSchema(name)) return *handle;
  load_extensions(extensions, type);
  if (const auto handle = c10::Dispatcher::singleton().findSchema(name)) return *handle;
  throw Error(pb::Failure::CAPTURE, "libtorch has no such operator");
}

bool is_host_only(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  const std::string& name = op.schema().name();
  if (name == ir::kCallOnGpuOp) return false;
  if (ir::has_trait(name, ir::kHostOnly)) return true;
  constexpr std::array kPortable{CUDA, CompositeExplicitAutograd, CompositeImplicitAutograd,
                                 CompositeExplicitAutogradNonFunctional};
  auto has = [&](c10::DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  return has(CPU) && std::ranges::none_of(kPortable, has);
}

void call_on_host(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack,
                  const std::vector<at::Tensor>& also_written, c10::Device device) {
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (size_t i = 0; i < stack.size(); ++i) {
    stack[i] = map_tensors(stack[i], [&](const at::Tensor& tensor) {
      at::Tensor copy = moved_to(c10::kCPU, tensor);
      const bool changes = is_written(op.schema().arguments()[i]) ||
                           std::ranges::any_of(also_written, [&](const at::Tensor& each) {
                             return each.is_same(tensor);
                           });
      if (changes && !copy.is_same(tensor)) written.emplace_back(tensor, copy);
      return copy;
    });
  }
  op.callBoxed(stack);
  for (const auto& [original, copy] : written) {
    if (original.sizes() == copy.sizes()) {
      original.copy_(copy);
    } else {
      original.set_(copy_with_layout(copy, device));
    }
  }
  auto to_device = [&](const at::Tensor& made) {
    // A 0-d byte tensor is a callback's handle, which its backward op identifies by address.
    if (!made.defined() || (made.dim() == 0 && made.scalar_type() == at::kByte)) return made;
    for (const auto& [original, copy] : written) {
      if (made.is_set_to(copy)) return original;
    }
    return moved_to(device, made);
  };
  for (c10::IValue& result : stack) result = map_tensors(result, to_device);
}

std::string describe(const pb::Op& op) {
  std::string text = op.type();
  if (op.role() == pb::FORWARD || op.role() == pb::BACKWARD) {
    text += op.role() == pb::FORWARD ? " in " : " in the backward pass of ";
    text += op.module().empty() ? "the top-level code" : cat("module '", op.module(), "'");
  } else if (!op.module().empty()) {
    text += cat(" for parameter '", op.module(), "'");
  }
  return op.source().empty() ? text : cat(text, " (", op.source(), ")");
}

}  // namespace tugline
