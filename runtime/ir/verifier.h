#pragma once

#include <optional>
#include <string>

#include "messages/task.pb.h"
#include "runtime/ir/ops.h"

/// Checks the invariants that passes and the executor rely on, in linear time.
namespace tugline::ir {

enum class Inputs : uint8_t {
  /// Every value comes from an op, a feed, a channel, the state or a constant.
  kDeclared,
  /// Ops may also read variables that nothing defines, as in one part of a split program.
  kImplicit,
};

/// Returns the first violation, if there is one. It checks that:
/// - indices are in range, sizes and strides agree, and each storage is a variable that owns
/// itself;
/// - a variable is defined before it is used or fetched, and no constant is redefined or written;
/// - roles are known, and no forward op reads the result of a backward op;
/// - an op has the right number of blocks, and they read only its arguments and their own results.
std::optional<std::string> verify(const pb::Program& program, Inputs inputs = Inputs::kDeclared);
std::optional<std::string> verify(const pb::RankProgram& program,
                                  Inputs inputs = Inputs::kDeclared);

/// Throws a CONFIG error unless a program from or for a file verifies, and has known dtypes and
/// unique names.
void check_stored(const pb::Program& program, Inputs inputs);

/// Throws a CONFIG error for an op that calls Python, which no file can hold.
void refuse_python(const Ops& ops);

}  // namespace tugline::ir
