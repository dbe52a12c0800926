#include "runtime/graphs/joined_programs.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/ir/builder.h"
#include "runtime/schedule/topology.h"
#include "runtime/tensor/layout.h"

namespace tugline {
namespace {

// No program has this many random ops.
constexpr int kOrdinalsOfACopy = 1 << 16;

}  // namespace

JoinedPrograms::JoinedPrograms(const std::vector<pb::CarrierSpec>& specs) {
  // Tasks go in order of id, so random numbers do not depend on which caller declared each.
  std::map<int64_t, const pb::TaskSpec*> tasks;
  for (const pb::CarrierSpec& spec : specs) {
    for (const pb::TaskSpec& task : spec.tasks()) tasks[task.task().id()] = &task;
  }
  for (const auto& [id, task] : tasks) {
    bodies_[id].set_task(id);
    for (const pb::Program& program : task->programs()) add(program, bodies_[id]);
  }
  for (const auto& [id, task] : tasks) {
    if (!task->condition().empty()) add_condition(*task);
  }
  for (const pb::CarrierSpec& spec : specs) {
    for (const std::string& name : spec.root_variables()) {
      const auto index = find(name);
      if (!index) {
        throw Error(pb::Failure::CONFIG, "'", name,
                    "' is to live in the root scope, and no task uses it");
      }
      pb::Variable& variable = variables_[*index];
      if (is_persistent(variable)) continue;
      variable.set_lazy(true);
      variable.set_kind(pb::Variable::STATE);
    }
  }
}

void JoinedPrograms::add(const pb::Program& program, pb::Body& body) {
  Ops ops = program.ops();
  const bool had_random_ops = !random_ops_.empty();
  number_random_ops(ops, program.origin());
  if (!had_random_ops) seed_ = program.seed();
  for (pb::Op& op : ops) {
    renumber(op, [&](int index) { return join(program, index); });
    *body.add_ops() = std::move(op);
  }
  pb::Extensions more = program.extensions();
  for (const std::string& library : more.libraries()) {
    if (std::ranges::count(extensions_.libraries(), library) == 0)
      extensions_.add_libraries(library);
  }
  more.clear_libraries();
  if (extensions_.python_executable().empty()) extensions_.MergeFrom(more);
}

int JoinedPrograms::join(const pb::Program& program, int index) {
  const pb::Variable& own = program.variables(index);
  const bool is_anonymous = own.name().starts_with(kAnonymous);
  const auto [entry, is_new] =
      indices_.try_emplace({is_anonymous ? program.origin() : 0, own.name()}, variables_.size());
  const int joined = entry->second;
  if (is_new) {
    ir::Builder(variables_).add(own);
    origins_.emplace_back(program.origin());
    const int base = own.storage() == index ? joined : join(program, own.storage());
    variables_[joined].set_storage(variables_[base].storage());
    variables_[joined].clear_parameter();
    return joined;
  }
  pb::Variable& known = variables_[joined];
  if (known.dtype() != own.dtype() || sizes_of(known) != sizes_of(own)) {
    throw Error(pb::Failure::CONFIG, "'", own.name(), "' is ", known.dtype(), sizes_of(known),
                " in one program and ", own.dtype(), sizes_of(own),
                " in another; the variables of a graph are joined by name, so rename one");
  }
  if (origins_[joined] != program.origin()) origins_[joined].reset();
  // A variable is state if any program says so, and otherwise a feed if any program says so.
  if (!is_persistent(known)) known.set_kind(std::max(known.kind(), own.kind()));
  return joined;
}

/// The parts of the first program keep their ordinals. A second copy of an op gets another.
void JoinedPrograms::number_random_ops(Ops& ops, uint64_t origin) {
  for (pb::Op& op : ops) {
    for (pb::Block& block : *op.mutable_blocks()) number_random_ops(*block.mutable_ops(), origin);
    if (op.random_ordinal() == 0) continue;
    const int count = random_ops_[{origin, op.random_ordinal()}]++;
    const int copy =
        random_copies_.try_emplace({origin, count}, random_copies_.size()).first->second;
    op.set_random_ordinal(op.random_ordinal() + copy * kOrdinalsOfACopy);
  }
}

void JoinedPrograms::add_condition(const pb::TaskSpec& spec) {
  const auto index = find(spec.condition());
  if (!index || variables_[*index].dtype() != "bool") {
    throw Error(pb::Failure::CONFIG, label(spec.task()), " reads the condition '", spec.condition(),
                "', ",
                index ? cat("which must be bool and is ", variables_[*index].dtype())
                      : "and no task has that variable");
  }
  bodies_[spec.task().id()].set_condition(*index);
}

std::optional<int> JoinedPrograms::find(const std::string& name) const {
  if (const auto named = indices_.find({0, name}); named != indices_.end()) return named->second;
  if (std::ranges::count(variables_, name, &pb::Variable::name) != 1) return std::nullopt;
  return std::ranges::find(variables_, name, &pb::Variable::name) - variables_.begin();
}

}  // namespace tugline
