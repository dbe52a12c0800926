#include <optional>

#include "runtime/compiler/passes/freezing_passes.h"
#include "runtime/kernels/packed_matmul.h"

namespace tugline {
namespace {

// The arguments of `kPackedProductOp`.
constexpr int kRows = 0, kActivation = 4, kSizes = 5, kAddend = 6, kAddendIsFirst = 7;

std::optional<Activation> activation_of(const pb::Op& op) {
  if (op.type() == "aten::relu") return Activation::kRelu;
  if (op.type() == "aten::silu") return Activation::kSilu;
  if (op.type() != "aten::gelu") return std::nullopt;
  return op.arguments(1).text() == "tanh" ? Activation::kTanhGelu : Activation::kGelu;
}

/// The packed product that makes `value` for one reader, if it has no addend yet and could as well
/// run in that reader's place.
pb::Op* open_product(const Draft& draft, const pb::Value& value) {
  pb::Op* source = draft.sole_source(value);
  const bool is_open = source != nullptr && source->type() == kPackedProductOp &&
                       !source->arguments(kAddend).has_variable() &&
                       draft.is_steady(source->arguments(kRows).variable());
  return is_open ? source : nullptr;
}

/// `op` becomes the product, which also does what `op` did through that argument.
void absorb(pb::Op& op, pb::Op& product, int argument, const pb::Value& value) {
  *product.mutable_arguments(argument) = value;
  op.set_type(product.type());
  op.set_module(product.module());
  op.set_source(product.source());
  op.mutable_arguments()->Swap(product.mutable_arguments());
  product.Clear();
}

void fuse_sum(const Draft& draft, pb::Op& op) {
  for (const int side : {1, 0}) {
    pb::Op* product = open_product(draft, op.arguments(side));
    if (product == nullptr || !op.arguments(1 - side).has_variable()) continue;
    *product->mutable_arguments(kAddendIsFirst) = boolean_value(side == 1);
    return absorb(op, *product, kAddend, op.arguments(1 - side));
  }
}

void fuse(const Draft& draft, pb::Op& op) {
  if (op.type() == "aten::add.Tensor" && is_literal(op.arguments(2), 1)) return fuse_sum(draft, op);
  pb::Op* product = op.arguments().empty() ? nullptr : open_product(draft, op.arguments(0));
  if (product == nullptr) return;
  if (op.type() == "aten::view" || op.type() == "aten::_unsafe_view") {
    return absorb(op, *product, kSizes, op.arguments(1));
  }
  const std::optional<Activation> activation = activation_of(op);
  if (activation && is_literal(product->arguments(kActivation), 0)) {
    absorb(op, *product, kActivation, integer_value(static_cast<int64_t>(*activation)));
  }
}

}  // namespace

void fuse_into_products(Drafts& drafts) {
  for (const Draft& draft : drafts) {
    for (pb::Op& op : draft.ops()) fuse(draft, op);
  }
}

}  // namespace tugline
