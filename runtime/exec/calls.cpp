#include "runtime/exec/calls.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <span>

#include "runtime/base/error.h"
#include "runtime/device/device_graph.h"
#include "runtime/exec/constants.h"
#include "runtime/exec/operators.h"
#include "runtime/exec/replay.h"
#include "runtime/tensor/layout.h"

namespace tugline {
namespace {

/// An argument: a literal, a tensor, a number that a 0-d tensor holds, or a list of those.
struct Operand {
  enum class Kind { kLiteral, kTensor, kNumber, kList };
  Kind kind = Kind::kLiteral;
  c10::IValue literal;
  Slot slot;
  /// Of the number, or of the list's items.
  c10::TypePtr type;
  std::vector<Operand> items;

  bool reads_a_number() const {
    return kind == Kind::kNumber || std::ranges::any_of(items, &Operand::reads_a_number);
  }

  c10::IValue load(Frame& frame) const {
    if (kind == Kind::kTensor) return slot.in(frame);
    if (kind == Kind::kNumber) return number_as(slot.in(frame).item(), type);
    if (kind == Kind::kLiteral) return literal;
    c10::impl::GenericList list(type);
    list.reserve(items.size());
    for (const Operand& item : items) list.push_back(item.load(frame));
    return list;
  }
};

Operand make_operand(const pb::Value& value, const c10::TypePtr& type,
                     const std::vector<Slot>& slots) {
  Operand operand;
  const auto& items = value.list().items();
  operand.type = without_optional(type);
  if (value.has_variable()) {
    const bool is_number = operand.type->kind() != c10::TypeKind::TensorType;
    operand.kind = is_number ? Operand::Kind::kNumber : Operand::Kind::kTensor;
    operand.slot = slots.at(value.variable());
  } else if (std::ranges::none_of(items, &pb::Value::has_variable)) {
    operand.literal = to_ivalue(value, type);
  } else if (operand.type->kind() != c10::TypeKind::ListType) {
    // The list tells a number from a tensor where both may stand, as in `x / len(x)`.
    operand.kind = Operand::Kind::kNumber;
    operand.slot = slots.at(items[0].variable());
  } else {
    operand.kind = Operand::Kind::kList;
    operand.type = operand.type->expectRef<c10::ListType>().getElementType();
    if (operand.type->kind() == c10::TypeKind::SymIntType) operand.type = c10::IntType::get();
    for (const pb::Value& item : items) {
      operand.items.push_back(make_operand(item, operand.type, slots));
    }
  }
  return operand;
}

void store(const pb::Value& result, c10::IValue value, const std::vector<Slot>& slots,
           Frame& frame) {
  if (result.has_variable()) {
    slots[result.variable()].in(frame) =
        value.isTensor() ? std::move(value).toTensor() : at::Tensor();
  } else if (result.has_list()) {
    const auto values = value.toListRef();
    const auto& items = result.list().items();
    TUGLINE_CHECK(std::ssize(values) == items.size(), "the kernel gave ", values.size(),
                  " tensors, and its capture ", items.size());
    for (int i = 0; i < items.size(); ++i) store(items[i], values[i], slots, frame);
  }
}

/// What a block makes and its op does not return.
std::vector<int> locals_of(const pb::Block& block, const pb::Op& op) {
  const std::vector<int> results = outputs_of(op);
  std::vector<int> locals;
  for (const pb::Op& inner : block.ops()) {
    std::ranges::copy_if(outputs_of(inner), std::back_inserter(locals),
                         [&](int made) { return std::ranges::count(results, made) == 0; });
  }
  return locals;
}

}  // namespace

struct Calls::Call {
  const pb::Op* op;
  /// None for an op with blocks.
  std::optional<c10::OperatorHandle> handle = {};
  std::vector<Operand> operands = {};
  std::vector<Calls> blocks = {};
  bool chooses_block = false;
  /// The argument of a random op that takes one.
  std::optional<int> generator = {};
  /// The variables for which this is the last use.
  std::vector<int> releases = {};
  /// On a GPU: it has no kernel for that.
  bool runs_on_host = false;
  /// For this call and those after it, so many in all.
  std::unique_ptr<Replay> replay = {};
  int replayed = 0;
};

Calls::Calls(const Ops& ops, const std::vector<int>& frees, Bindings& bindings)
    : bindings_(bindings) {
  for (const pb::Op& op : ops) {
    Call& call = calls_.emplace_back(compile(op));
    for (const pb::Block& block : op.blocks()) {
      call.blocks.emplace_back(block.ops(), locals_of(block, op), bindings);
    }
  }
  std::set<int> unplaced(frees.begin(), frees.end());
  for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
    for (const int variable : variables_of(*call->op)) {
      if (unplaced.erase(variable) > 0) call->releases.push_back(variable);
    }
  }
  if (bindings.replay != nullptr && bindings.replay->is_launch_bound) plan_replays(ops);
}

void Calls::plan_replays(const Ops& ops) {
  std::vector<bool> is_recordable;
  is_recordable.reserve(calls_.size());
  for (const Call& call : calls_) {
    is_recordable.push_back(call.handle && !call.runs_on_host &&
                            std::ranges::none_of(call.operands, &Operand::reads_a_number) &&
                            can_be_recorded(*call.op, *call.handle, bindings_.variables));
  }
  ReplaySetting& setting = *bindings_.replay;
  for (const auto& stretch :
       stretches_to_replay(ops, is_recordable, bindings_.variables, setting)) {
    Call& first = calls_[stretch.first];
    std::set<int> freed;
    for (int i = stretch.first; i < stretch.second; ++i)
      freed.insert(calls_[i].releases.begin(), calls_[i].releases.end());
    first.replay = std::make_unique<Replay>(ops, stretch, freed, bindings_.variables,
                                            bindings_.slots, setting);
    first.replayed = stretch.second - stretch.first;
  }
}

Calls::Calls(Calls&&) noexcept = default;
Calls::~Calls() = default;

Calls::Call Calls::compile(const pb::Op& op) const {
  Call call{.op = &op, .chooses_block = op.type() == kCondOp};
  if (!op.blocks().empty()) return call;
  try {
    call.handle = find_operator(op.type(), bindings_.extensions);
    call.runs_on_host = !bindings_.device.is_cpu() && needs_the_host(*call.handle);
    const auto& parameters = call.handle->schema().arguments();
    if (std::ssize(parameters) != op.arguments_size()) {
      throw Error(pb::Failure::CAPTURE, "it has ", op.arguments_size(),
                  " arguments for the schema ", call.handle->schema());
    }
    for (int i = 0; i < op.arguments_size(); ++i) {
      const c10::TypePtr& type = parameters[i].type();
      call.operands.push_back(make_operand(op.arguments(i), type, bindings_.slots));
      if (op.random_ordinal() != 0 &&
          without_optional(type)->kind() == c10::TypeKind::GeneratorType) {
        call.generator = i;
      }
    }
  } catch (const std::exception& error) {
    throw Error(pb::Failure::CAPTURE, "cannot run ", describe(op), ": ", brief_message(error));
  }
  return call;
}

void Calls::run(Frame& frame, RandomStream& random, const std::atomic<bool>& stop,
                const OpListener& listener) {
  for (size_t next = 0; next < calls_.size();) {
    const std::span<Call> stretch(&calls_[next], std::max(calls_[next].replayed, 1));
    next += stretch.size();
    const bool is_replayed = stretch[0].replay && replay(stretch, frame, random, stop);
    for (Call& call : stretch) {
      if (is_replayed) {
        for (const int variable : call.releases) frame[variable].reset();
      } else {
        run_one(call, frame, random, stop);
      }
      if (listener) listener(*call.op);
    }
  }
}

bool Calls::replay(std::span<Call> stretch, Frame& frame, RandomStream& random,
                   const std::atomic<bool>& stop) {
  RandomStream after = random;
  std::set<uint64_t> seeds;
  for (const Call& call : stretch) {
    const int ordinal = call.op->random_ordinal();
    if (ordinal != 0) seeds.insert(after.next_shared_seed(ordinal));
  }
  auto record = [&](DeviceGraph& graph, Frame& scratch) {
    recording_ = &graph;
    const auto end = c10::make_scope_exit([&] { recording_ = nullptr; });
    for (Call& call : stretch) run_one(call, scratch, random, stop);
  };
  if (seeds.size() > 1 ||
      !stretch[0].replay->run(frame, seeds.empty() ? 0 : *seeds.begin(), record))
    return false;
  random = std::move(after);
  return true;
}

void Calls::run_one(Call& call, Frame& frame, RandomStream& random, const std::atomic<bool>& stop) {
  if (stop.load(std::memory_order_relaxed)) throw Error(pb::Failure::CANCELLED, "cancelled");
  const pb::Op& op = *call.op;
  size_t block = 0;
  try {
    if (!op.aliases().empty()) rejoin_aliases(op, frame);
    if (call.handle) invoke(call, frame, random);
    if (call.chooses_block) {
      block = bindings_.slots.at(op.arguments(0).variable()).in(frame).is_nonzero() ? 0 : 1;
    }
  } catch (const std::exception& error) {
    stack_.clear();
    explain(op, frame, error);
  }
  if (!call.handle) call.blocks.at(block).run(frame, random, stop);
  for (const int variable : call.releases) frame[variable].reset();
}

void Calls::invoke(const Call& call, Frame& frame, RandomStream& random) {
  const int ordinal = call.op->random_ordinal();
  const c10::Device device = call.runs_on_host ? c10::kCPU : bindings_.device;
  at::Generator generator;
  std::optional<BorrowedDefaultGenerator> borrowed;
  std::optional<BorrowedDefaultGenerator> borrowed_on_host;
  if (ordinal != 0 && recording_ != nullptr) {
    generator = recording_->seek(RandomStream::offset_of(ordinal));
  } else if (call.generator) {
    generator = call.runs_on_host ? bindings_.host_generator : bindings_.generator;
    seed_for(ordinal, random, generator);
  } else if (ordinal != 0) {
    borrowed.emplace(ordinal, random, device);
    // Python code may draw on either.
    if (!device.is_cpu() && is_python_op(call.op->type()))
      borrowed_on_host.emplace(-ordinal, random, c10::kCPU);
  }
  auto attempt = [&] {
    stack_.clear();
    for (const Operand& operand : call.operands) stack_.push_back(operand.load(frame));
    if (call.generator) stack_[*call.generator] = generator;
    call_kernel(call, frame);
  };
  // A kernel allocates before it writes or draws, so it can be called again.
  bindings_.replay != nullptr ? bindings_.replay->graphs.with_room(attempt) : attempt();

  const auto& results = call.op->results();
  for (int i = 0; i < results.size(); ++i) {
    store(results[i], std::move(stack_.at(i)), bindings_.slots, frame);
  }
  stack_.clear();
  if (!bindings_.device.is_cpu()) restore_strides(*call.op, frame);
}

void Calls::call_kernel(const Call& call, Frame& frame) {
  if (!call.runs_on_host) return call.handle->callBoxed(stack_);
  std::vector<at::Tensor> written;
  for (const int index : call.op->writes()) written.push_back(bindings_.slots[index].in(frame));
  try {
    call_on_host(*call.handle, stack_, written, bindings_.device);
  } catch (const c10::OutOfMemoryError& error) {
    // It may have taken effect, and so must not be called again.
    throw Error(pb::Failure::OP, brief_message(error));
  }
}

/// A GPU's kernel may lay its result out otherwise than was captured, and later views rely on that.
void Calls::restore_strides(const pb::Op& op, Frame& frame) const {
  for (const int output : outputs_of(op)) {
    const pb::Variable& variable = bindings_.variables[output];
    at::Tensor& tensor = bindings_.slots[output].in(frame);
    const bool is_new = variable.storage() == output && op.type() != kAssignOp;
    if (!is_new || !tensor.defined() || tensor.is_sparse() || has_captured_order(tensor, variable))
      continue;
    tensor = with_captured_layout(tensor, variable, false);
  }
}

void Calls::rejoin_aliases(const pb::Op& op, Frame& frame) const {
  std::map<int, std::vector<View>> by_storage;
  for (const int index : changes_of(op)) {
    const pb::Variable& variable = bindings_.variables[index];
    at::Tensor& tensor = bindings_.slots[index].in(frame);
    if (tensor.defined()) by_storage[variable.storage()].push_back({&tensor, &variable});
  }
  for (const auto& [storage, views] : by_storage) rejoin(views);
}

void Calls::explain(const pb::Op& op, Frame& frame, const std::exception& error) const {
  // A guard has said it all.
  if (const pb::Failure failure = to_failure(error); failure.kind() == pb::Failure::CAPTURE) {
    throw Error(failure);
  }
  for (const int input : inputs_of(op)) {
    if (bindings_.slots[input].in(frame).defined()) continue;
    throw Error(pb::Failure::OP, describe(op), " reads '", bindings_.variables[input].name(),
                "', which has no value in this micro-batch");
  }
  throw Error(pb::Failure::OP, describe(op), " failed: ", brief_message(error));
}

}  // namespace tugline
