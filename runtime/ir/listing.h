#pragma once

#include <string>

#include "runtime/ir/ops.h"

/// Programs as text for people.
namespace tugline {

/// Its inputs and its state, and then a line for each op.
std::string listing(const pb::Program& program);
std::string listing(const pb::Op& op, const Variables& variables);

/// "forward" and so on.
std::string role_name(pb::Role role);

}  // namespace tugline
