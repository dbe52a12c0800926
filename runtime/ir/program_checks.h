#pragma once

#include "runtime/ir/ops.h"

/// For programs that go to a file or come from one. Both throw CONFIG errors.
namespace tugline {

void refuse_python(const Ops& ops);

/// Checks all that the rest of the runtime takes on trust.
void check_program(pb::Program& program);

}  // namespace tugline
