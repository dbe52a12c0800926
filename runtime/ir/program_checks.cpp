#include "runtime/ir/program_checks.h"

#include <algorithm>
#include <set>

#include "runtime/base/error.h"
#include "runtime/tensor/dtype.h"

namespace tugline {

void refuse_python(const Ops& ops) {
  for (const pb::Op& op : ops) {
    if (is_python_op(op.type())) {
      throw Error(pb::Failure::CONFIG, "the op at ", op.source(),
                  " runs Python, and a program file holds none");
    }
    for (const pb::Block& block : op.blocks()) refuse_python(block.ops());
  }
}

void check_program(pb::Program& program) {
  auto require = [](bool holds) {
    if (!holds) throw Error(pb::Failure::CONFIG, "its contents are not a valid program");
  };
  auto checked = [&](int index) {
    require(index >= 0 && index < program.variables_size());
    return index;
  };
  auto is_negative = [](int64_t number) { return number < 0; };
  std::set<std::string> names;
  for (const pb::Variable& variable : program.variables()) {
    checked(variable.storage());
    checked(variable.parameter());
    parse_dtype(variable.dtype());
    require((variable.name().empty() || names.insert(variable.name()).second) &&
            variable.offset() >= 0 && std::ranges::none_of(variable.sizes(), is_negative) &&
            std::ranges::none_of(variable.strides(), is_negative) &&
            (variable.strides().empty() || variable.strides_size() == variable.sizes_size()));
  }
  for (pb::Op& op : *program.mutable_ops()) renumber(op, checked);
  std::ranges::for_each(program.feeds(), checked);
  std::ranges::for_each(program.fetches(), checked);
}

}  // namespace tugline
