#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "messages/program.pb.h"

namespace tugline {

/// Converts the literal `value` to the dispatcher's form for an argument of `type`.
c10::IValue to_ivalue(const pb::Value& value, const c10::TypePtr& type);

/// The tensor that a CONSTANT variable holds.
at::Tensor to_tensor(const pb::Variable& constant);

/// `type` without its outer Optional.
c10::TypePtr without_optional(const c10::TypePtr& type);

/// Converts the number to an argument of that type.
c10::IValue number_as(const c10::Scalar& number, const c10::TypePtr& type);

}  // namespace tugline
