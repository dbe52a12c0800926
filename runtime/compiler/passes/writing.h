#pragma once

#include <vector>

#include "runtime/ir/ops.h"

/// What several passes write.
namespace tugline {

/// Makes `tugline::product` of an `mm` or an `addmm` that it can stand for. Returns whether the op
/// is now one of our products, of dense factors with that dtype.
bool make_product(pb::Op& op, const Variables& variables, std::string_view dtype = "float32");

/// The eight numbers of kernels/window.h, from lists of one or two: the size, stride, padding and
/// dilation.
pb::Value window_value(std::initializer_list<pb::Value> lists);

/// A new float32 variable with memory of its own.
pb::Value add_float_variable(pb::Program& program, const std::vector<int64_t>& sizes);

}  // namespace tugline
