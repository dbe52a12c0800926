#include "runtime/exec/constants.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/List.h>
#include <ATen/core/jit_type.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>
#include <string>

#include "runtime/base/error.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

template <class Enum>
Enum named(const std::map<std::string, Enum>& names, const std::string& name) {
  const auto found = names.find(name);
  if (found == names.end()) throw Error(pb::Failure::CAPTURE, "'", name, "' is not supported");
  return found->second;
}

c10::MemoryFormat parse_memory_format(const std::string& name) {
  return named<c10::MemoryFormat>({{"contiguous_format", c10::MemoryFormat::Contiguous},
                                   {"preserve_format", c10::MemoryFormat::Preserve},
                                   {"channels_last", c10::MemoryFormat::ChannelsLast},
                                   {"channels_last_3d", c10::MemoryFormat::ChannelsLast3d}},
                                  name);
}

c10::IValue list_as(const pb::Value::List& list, const c10::TypePtr& type) {
  c10::TypePtr element = type->expectRef<c10::ListType>().getElementType();
  if (element->kind() == c10::TypeKind::SymIntType) element = c10::IntType::get();
  c10::impl::GenericList items(element);
  for (const pb::Value& item : list.items()) items.push_back(to_ivalue(item, element));
  return items;
}

}  // namespace

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

c10::IValue number_as(const c10::Scalar& number, const c10::TypePtr& type) {
  switch (type->kind()) {
    // As in `x + 1`: a wrapped number takes no part in type promotion.
    case c10::TypeKind::TensorType:
      return at::native::wrapped_scalar_tensor(number);
    case c10::TypeKind::FloatType:
      return number.toDouble();
    case c10::TypeKind::BoolType:
      return number.toBool();
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
      return number.toLong();
    default:
      return number;
  }
}

c10::IValue to_ivalue(const pb::Value& value, const c10::TypePtr& type) {
  const c10::TypePtr wanted = without_optional(type);
  switch (value.value_case()) {
    case pb::Value::kInteger:
      return number_as(value.integer(), wanted);
    case pb::Value::kReal:
      return number_as(value.real(), wanted);
    case pb::Value::kBoolean:
      return number_as(value.boolean(), wanted);
    case pb::Value::kComplex:
      return number_as(c10::complex<double>(value.complex().real(), value.complex().imag()),
                       wanted);
    case pb::Value::kText:
      return value.text();
    case pb::Value::kDtype:
      return parse_dtype(value.dtype());
    case pb::Value::kDevice:
      return c10::Device(value.device());
    case pb::Value::kLayout:
      return named<c10::Layout>({{"strided", c10::kStrided}}, value.layout());
    case pb::Value::kMemoryFormat:
      return parse_memory_format(value.memory_format());
    case pb::Value::kList:
      return list_as(value.list(), wanted);
    case pb::Value::VALUE_NOT_SET:
      // Python shows an undefined tensor as None, also where the schema has no Optional.
      return type->kind() == c10::TypeKind::TensorType ? c10::IValue(at::Tensor()) : c10::IValue();
    case pb::Value::kVariable:
      break;
  }
  throw Error(pb::Failure::CAPTURE, "a tensor is given where a ", type->str(), " is expected");
}

at::Tensor to_tensor(const pb::Variable& constant) {
  const c10::IntArrayRef sizes(constant.sizes().data(), constant.sizes().size());
  at::Tensor tensor = at::empty(sizes, parse_dtype(constant.dtype()));
  TUGLINE_CHECK(tensor.nbytes() == constant.data().size(), "constant ", constant.name(), " has ",
                constant.data().size(), " bytes for sizes ", sizes);
  std::ranges::copy(constant.data(), static_cast<char*>(tensor.mutable_data_ptr()));
  return tensor;
}

}  // namespace tugline
