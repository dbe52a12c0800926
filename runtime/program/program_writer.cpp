#include "runtime/program/program_writer.h"

#include <algorithm>

#include "runtime/exec/op_sequence.h"
#include "runtime/ir/builder.h"
#include "runtime/program/complete.h"
#include "runtime/tensor/dtype.h"

namespace tugline {

void ProgramWriter::describe(int index) {
  const at::Tensor& example = examples_[index];
  ir::Builder builder(program_);
  pb::Variable& variable = builder.variable(
      builder.temporary(std::string(dtype_name(example.scalar_type())), example.sizes().vec()));
  variable.mutable_strides()->Assign(example.strides().begin(), example.strides().end());
  variable.set_offset(example.storage_offset());
  const auto first = std::ranges::find_if(
      examples_, [&](const at::Tensor& other) { return other.is_alias_of(example); });
  variable.set_storage(static_cast<int>(first - examples_.begin()));
}

pb::Value ProgramWriter::input(const std::string& name, const at::Tensor& example) {
  const int index = program_.variables_size();
  examples_.push_back(example.detach().clone(c10::MemoryFormat::Contiguous));
  describe(index);
  program_.mutable_variables(index)->set_name(name);
  program_.mutable_variables(index)->set_kind(pb::Variable::FEED);
  program_.add_feeds(index);
  return variable_value(index);
}

pb::Value ProgramWriter::call(const std::string& type, std::initializer_list<pb::Value> arguments) {
  // The op joins the program only after it has run on the examples.
  const int index = program_.variables_size();
  Ops ops;
  ir::Builder(program_).into(ops).call(type, arguments, {index});

  Bindings bindings{program_.variables(), program_.extensions(), {}, c10::kCPU, {}, {}};
  for (int i = 0; i <= index; ++i) bindings.slots.push_back({.index = i});
  Frame frame = examples_;
  frame.emplace_back();
  RandomStream random;
  OpSequence(ops, {}, bindings).run(frame, random, false);

  examples_ = std::move(frame);
  describe(index);
  program_.mutable_ops()->MergeFrom(ops);
  return variable_value(index);
}

Program ProgramWriter::finish(const std::map<std::string, pb::Value>& outputs) const {
  pb::Program program = program_;
  std::vector<std::string> names;
  for (const auto& [name, value] : outputs) {
    names.push_back(name);
    program.add_fetches(value.variable());
  }
  return {complete_function(std::move(program), names), {}};
}

}  // namespace tugline
