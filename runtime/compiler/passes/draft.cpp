#include "runtime/compiler/passes/draft.h"

#include <algorithm>
#include <thread>

#include "runtime/base/text.h"
#include "runtime/compiler/passes/rewrites.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

void prune_body(pb::RankProgram& program) {
  Ops& ops = *program.mutable_bodies(0)->mutable_ops();
  std::vector<bool> cleared;
  for (const pb::Op& op : ops) cleared.push_back(op.type().empty());
  erase_ops(ops, cleared);

  pb::Program whole;
  auto trade = [&] {
    whole.mutable_ops()->Swap(&ops);
    whole.mutable_variables()->Swap(program.mutable_variables());
    whole.mutable_fetches()->Swap(program.mutable_fetches());
  };
  trade();
  prune(whole);
  trade();
}

}  // namespace

Draft::Draft(pb::RankProgram& program, const State& state)
    : program_(program),
      state_(state),
      uses_(program.variables_size()),
      sources_(program.variables_size()) {
  for (pb::Op& op : ops()) {
    for (const int input : inputs_of(op)) ++uses_[input];
    for (const int output : outputs_of(op)) sources_[output] = &op;
    // The results of these may be their arguments under other names.
    const bool is_opaque = op.type() == kAssignOp || !op.blocks().empty();
    for (const int index : is_opaque ? variables_of(op) : changes_of(op)) {
      unsteady_storages_.insert(variable(index).storage());
    }
  }
  for (const int fetch : program.fetches()) {
    ++uses_[fetch];
    fetched_storages_.insert(variable(fetch).storage());
  }
}

bool Draft::is_steady(int index) const {
  return !unsteady_storages_.contains(variable(index).storage());
}

bool Draft::is_pure(const pb::Op& op) const {
  const std::vector<int> outputs = outputs_of(op);
  // Whoever takes a fetch may write to it.
  auto is_fetched = [&](int index) {
    return fetched_storages_.contains(variable(index).storage());
  };
  return (op.type().starts_with("aten::") || op.type() == "tugline::size") &&
         op.random_ordinal() == 0 && !outputs.empty() &&
         std::ranges::none_of(outputs, is_fetched) &&
         std::ranges::all_of(variables_of(op), [&](int index) { return is_steady(index); });
}

const at::Tensor* Draft::weight(const pb::Value& value) const {
  if (!value.has_variable() || !is_persistent(variable(value.variable()))) return nullptr;
  const auto found = state_.find(variable(value.variable()).name());
  return found != state_.end() && found->second.defined() ? &found->second : nullptr;
}

pb::Op* Draft::sole_source(const pb::Value& value) const {
  const bool is_sole =
      value.has_variable() && value.variable() < std::ssize(uses_) && uses_[value.variable()] == 1;
  return is_sole ? sources_[value.variable()] : nullptr;
}

std::string Draft::fingerprint(const pb::Op& op) const {
  pb::Op call;
  call.set_type(op.type());
  *call.mutable_arguments() = op.arguments();
  std::string operands;
  renumber(call, [&](int index) {
    const pb::Variable& operand = variable(index);
    if (operand.kind() == pb::Variable::CONSTANT) {
      operands += cat(operand.dtype(), " ", operand.data().size(), " ", operand.data());
      for (const int64_t size : operand.sizes()) operands += cat(" ", size);
    } else if (is_persistent(operand)) {
      operands += cat("state ", operand.name().size(), " ", operand.name());
    } else {
      operands += cat("variable ", index);
    }
    operands += ';';
    return 0;
  });
  return call.SerializeAsString() + operands;
}

pb::Value Draft::add_weight(const std::string& name) const {
  const int index = program_.variables_size();
  const at::Tensor& tensor = state_.at(name);
  pb::Variable& added = *program_.add_variables();
  added.set_storage(index);
  added.set_dtype(std::string(dtype_name(tensor.scalar_type())));
  added.mutable_sizes()->Assign(tensor.sizes().begin(), tensor.sizes().end());
  make_weight(index, name);
  return variable_value(index);
}

void Draft::make_weight(int index, const std::string& name) const {
  variable(index).set_kind(pb::Variable::STATE);
  variable(index).set_name(name);
}

Drafts::Drafts(std::vector<pb::RankProgram>& programs, State& state)
    : programs_(programs), state_(state) {
  settle();
}

std::string Drafts::store(at::Tensor weight) {
  std::string name;
  do {
    name = cat("@frozen", stored_++);
  } while (state_.contains(name));
  state_[name] = std::move(weight);
  return name;
}

std::multiset<std::string> Drafts::names_read() const {
  std::multiset<std::string> names;
  for (const pb::RankProgram& program : programs_) {
    auto note = [&](int index) {
      if (is_persistent(program.variables(index))) names.insert(program.variables(index).name());
    };
    for (const pb::Op& op : program.bodies(0).ops()) std::ranges::for_each(inputs_of(op), note);
    std::ranges::for_each(program.fetches(), note);
  }
  return names;
}

void Drafts::release_unread() {
  const std::multiset<std::string> read = names_read();
  std::vector<at::Tensor> unread;
  for (auto entry = state_.begin(); entry != state_.end();) {
    const bool is_read = read.contains(entry->first);
    if (!is_read) unread.push_back(std::move(entry->second));
    entry = is_read ? std::next(entry) : state_.erase(entry);
  }
  // On this thread, a `BufferPool` would keep their memory.
  if (!unread.empty()) std::thread([&] { unread.clear(); }).join();
}

void Drafts::settle() {
  drafts_.clear();
  for (pb::RankProgram& program : programs_) {
    prune_body(program);
    drafts_.emplace_back(program, state_);
  }
  release_unread();
}

}  // namespace tugline
