#include "runtime/ir/graph.h"

#include <algorithm>
#include <memory>
#include <numeric>

#include "runtime/base/text.h"
#include "runtime/ir/traits.h"

namespace tugline::ir {

Graph::Graph(const Variables& variables)
    : variables_(&variables), def_uses_(variables.size()), storages_(variables.size()) {}

Graph::Graph(const pb::Program& program) : Graph(program.variables()) {
  add_ops(program.ops());
  for (const int fetch : program.fetches()) add_fetch(fetch);
}

Graph::Graph(const pb::RankProgram& program) : Graph(program.variables()) {
  for (const pb::Body& body : program.bodies()) add_ops(body.ops());
  for (const int fetch : program.fetches()) add_fetch(fetch);
}

Graph::Graph(const pb::Body& body, const Variables& variables) : Graph(variables) {
  add_ops(body.ops());
}

void Graph::add_ops(const Ops& ops) {
  for (const pb::Op& op : ops) {
    const int index = size();
    ops_.push_back(&op);
    // The results of these ops may be their arguments under other names.
    const bool is_opaque = op.type() == kAssignOp || !op.blocks().empty();
    const bool is_by_offset = has_trait(op, kAddressesByOffset);
    auto access = [&](int variable) -> Storage& {
      auto& [first, last] = def_uses_[variable].positions;
      first = std::min(first, op.position());
      last = std::max(last, op.position());
      Storage& memory = storages_[(*this)[variable].storage()];
      memory.last_access = index;
      memory.may_be_aliased |= is_opaque;
      return memory;
    };
    for_each_variable(op.arguments(), [&](int input) {
      ++def_uses_[input].uses;
      def_uses_[input].last_use = index;
      Storage& memory = access(input);
      memory.is_read = true;
      memory.is_addressed |= is_by_offset;
    });
    for_each_variable(op.results(), [&](int output) {
      access(output);
      DefUse& entry = def_uses_[output];
      entry.producer = index;
      if (entry.first_producer < 0) entry.first_producer = index;
    });
    add_writes(op, !op.results().empty() || !op.blocks().empty());
  }
}

void Graph::add_writes(const pb::Op& op, bool may_reshape) {
  for (const int changed : changes_of(op)) {
    Storage& memory = storages_[(*this)[changed].storage()];
    memory.last_write = memory.last_access = size() - 1;
    memory.is_reshaped |= may_reshape;
  }
  for (const pb::Block& block : op.blocks()) {
    for (const pb::Op& inner : block.ops()) add_writes(inner, may_reshape);
  }
}

void Graph::add_fetch(int variable) {
  ++def_uses_[variable].uses;
  def_uses_[variable].last_use = size();
  storages_[(*this)[variable].storage()].is_fetched = true;
}

Graph::DefUse Graph::def_use(Var variable) const {
  const bool is_known = variable.index >= 0 && variable.index < std::ssize(def_uses_);
  return is_known ? def_uses_[variable.index] : DefUse();
}

Graph::Storage Graph::storage(Var variable) const {
  const bool is_known = variable.index >= 0 && (*this)[variable].storage() < std::ssize(storages_);
  return is_known ? storages_[(*this)[variable].storage()] : Storage();
}

SymShape Graph::shape(Var variable) const {
  if (!shapes_.empty()) return shapes_[variable.index];
  SymShape sizes;
  for (const int64_t size : (*this)[variable].sizes()) sizes.push_back({size});
  return sizes;
}

bool Graph::is_for_cuda() const {
  return std::ranges::count(variables(), pb::Variable::CUDA, &pb::Variable::device) > 0;
}

const pb::Op* Graph::produced_by(Var variable, std::string_view type) const {
  const int index = producer(variable);
  return index >= 0 && op(index).type() == type ? &op(index) : nullptr;
}

const pb::Op* Graph::solely_produced_by(Var variable, std::string_view type) const {
  return use_count(variable) == 1 ? produced_by(variable, type) : nullptr;
}

bool Graph::is_float(Var variable) const {
  return variable.index >= 0 && (*this)[variable].dtype() == "float32" &&
         !(*this)[variable].sparse();
}

bool Graph::is_pure(const pb::Op& op) const {
  const std::vector<int> outputs = outputs_of(op);
  // Whoever takes a fetch may write to it.
  return has_trait(op, kNoHiddenEffects) && !is_random(op) && !outputs.empty() &&
         std::ranges::none_of(outputs, [&](int output) { return is_fetched(output); }) &&
         std::ranges::all_of(variables_of(op), [&](int index) { return is_immutable(index); });
}

std::string Graph::fingerprint(const pb::Op& op) const {
  pb::Op call;
  call.set_type(op.type());
  call.set_role(op.role());
  *call.mutable_arguments() = op.arguments();
  std::string operands;
  renumber(call, [&](int index) {
    const pb::Variable& operand = (*this)[index];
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

bool Graph::accumulates_gradient(const pb::Op& op) const {
  if (op.type() != "aten::add_.Tensor" || !op.arguments(1).has_variable()) return false;
  const pb::Variable& sum = (*this)[op.arguments(0)];
  return sum.kind() == pb::Variable::GRADIENT && !sum.sparse() && is_literal(op.arguments(2), 1);
}

std::vector<int> Graph::live_ins() const {
  std::vector<int> reads;
  std::vector<bool> is_known(variables().size());
  for (const pb::Op& op : ops()) {
    std::vector<int> inputs = inputs_of(op);
    for (const int changed : changes_of(op)) {
      if (op.type() == kZeroGradientOp) is_known[changed] = true;
      inputs.push_back(changed);
    }
    for (const int input : inputs) {
      if (!is_known[input] && (*this)[input].kind() != pb::Variable::CONSTANT)
        reads.push_back(input);
      is_known[input] = true;
    }
    for (const int output : outputs_of(op)) is_known[output] = true;
  }
  return reads;
}

std::vector<int> Graph::definitions() const {
  std::vector<int> defined;
  std::vector<bool> is_known(variables().size());
  for (const pb::Op& op : ops()) {
    for (const auto& indices : {outputs_of(op), changes_of(op)}) {
      for (const int index : indices) {
        if (!is_known[index]) defined.push_back(index);
        is_known[index] = true;
      }
    }
  }
  return defined;
}

std::set<int> Graph::written_buffers() const {
  std::set<int> buffers;
  for (const pb::Op& op : ops()) {
    if (op.role() == pb::OPTIMIZE) continue;
    for (const auto& indices : {outputs_of(op), changes_of(op)}) {
      for (const int index : indices) {
        if ((*this)[index].kind() == pb::Variable::STATE) buffers.insert(index);
      }
    }
  }
  return buffers;
}

std::vector<bool> Graph::backward_slice(const SliceQuery& query) const {
  std::vector<bool> is_needed(variables().size());
  std::vector<bool> is_storage_needed(variables().size());
  auto need = [&](int variable) {
    is_needed[variable] = !query.given.contains(variable);
    is_storage_needed[(*this)[variable].storage()] = true;
  };
  auto needs_storage = [&](int v) -> bool { return is_storage_needed[(*this)[v].storage()]; };
  auto needs = [&](int v) -> bool {
    return query.includes_views ? needs_storage(v) : is_needed[v];
  };
  std::ranges::for_each(query.outputs, need);
  std::vector<bool> slice(size());
  for (int i = size() - 1; i >= 0; --i) {
    const pb::Op& each = op(i);
    const bool contributes = std::ranges::any_of(outputs_of(each), needs) ||
                             std::ranges::any_of(each.writes(), needs_storage);
    slice[i] = (query.is_root && query.is_root(each)) ||
               (contributes && (!query.may_add || query.may_add(each)));
    if (slice[i]) for_each_variable(each.arguments(), need);
  }
  return slice;
}

MutableGraph::MutableGraph(pb::Program& program)
    : Graph(program),
      mutable_variables_(program.mutable_variables()),
      fetches_(program.mutable_fetches()),
      bodies_{program.mutable_ops()},
      is_erased_(size()) {}

MutableGraph::MutableGraph(pb::RankProgram& program)
    : Graph(program),
      mutable_variables_(program.mutable_variables()),
      fetches_(program.mutable_fetches()),
      is_erased_(size()) {
  for (pb::Body& body : *program.mutable_bodies()) bodies_.push_back(body.mutable_ops());
}

Builder MutableGraph::insert_before(int index) {
  return builder().into(insertions_[index], op(index));
}

void MutableGraph::forward_values(const std::function<void(int, pb::Op&)>& visit) {
  replacements_.resize(variables().size());
  std::iota(replacements_.begin(), replacements_.end(), 0);
  for (int i = 0; i < size(); ++i) {
    renumber(op(i), [&](int index) { return replacements_[index]; });
    visit(i, op(i));
  }
}

void MutableGraph::commit() {
  int index = 0;
  for (Ops* body : bodies_) {
    // Only pointers move, and no op is copied.
    std::vector<pb::Op*> old(body->size());
    body->ExtractSubrange(0, body->size(), old.data());
    for (pb::Op* each : old) {
      std::unique_ptr<pb::Op> owned(each);
      if (auto inserted = insertions_.extract(index)) {
        for (pb::Op& added : inserted.mapped()) body->Add(std::move(added));
      }
      if (!is_erased_[index++]) body->AddAllocated(owned.release());
    }
  }
}

}  // namespace tugline::ir
