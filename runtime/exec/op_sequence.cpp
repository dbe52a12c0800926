#include "runtime/exec/op_sequence.h"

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
#include "runtime/exec/cuda_graphs.h"
#include "runtime/exec/operators.h"
#include "runtime/exec/rows.h"
#include "runtime/ir/traits.h"
#include "runtime/tensor/layout.h"

namespace tugline {
namespace {

/// An argument: a literal, a tensor, a number that a 0-d tensor holds, or a list of those.
struct Operand {
  enum class Kind { kLiteral, kTensor, kNumber, kList };
  Kind kind = Kind::kLiteral;
  c10::IValue literal;
  Slot slot;
  /// The type of the number, or of the list's items.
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
    // A list of one marks a number where the schema also allows a tensor, as in `x / len(x)`.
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

/// The variables that a block produces and its op does not return.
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

struct OpSequence::Call {
  const pb::Op* op;
  /// It is empty for an op with blocks.
  std::optional<c10::OperatorHandle> handle = {};
  std::vector<Operand> operands = {};
  std::vector<OpSequence> blocks = {};
  bool chooses_block = false;
  /// The index of the generator argument, for a random op that has one.
  std::optional<int> generator = {};
  /// The variables for which this is the last use.
  std::vector<int> releases = {};
  /// The program runs on a GPU, and the op has only a CPU kernel.
  bool runs_on_host = false;
  /// The graphed segment that starts at this call, and how many calls it covers.
  std::unique_ptr<GraphedSegment> graphed = {};
  int graphed_calls = 0;
};

OpSequence::OpSequence(const Ops& ops, const std::vector<int>& frees, Bindings& bindings)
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
  if (bindings.cuda_graphs != nullptr && bindings.cuda_graphs->is_launch_bound)
    plan_graphed_segments(ops);
}

void OpSequence::plan_graphed_segments(const Ops& ops) {
  std::vector<bool> is_capturable;
  is_capturable.reserve(calls_.size());
  for (const Call& call : calls_) {
    is_capturable.push_back(call.handle && !call.runs_on_host &&
                            std::ranges::none_of(call.operands, &Operand::reads_a_number) &&
                            is_capturable_op(*call.op, *call.handle, bindings_.variables));
  }
  CudaGraphContext& context = *bindings_.cuda_graphs;
  for (const auto& segment :
       segments_to_capture(ops, is_capturable, bindings_.variables, context)) {
    Call& first = calls_[segment.first];
    std::set<int> freed;
    for (int i = segment.first; i < segment.second; ++i)
      freed.insert(calls_[i].releases.begin(), calls_[i].releases.end());
    first.graphed = std::make_unique<GraphedSegment>(ops, segment, freed, bindings_.variables,
                                                     bindings_.slots, context);
    first.graphed_calls = segment.second - segment.first;
  }
}

OpSequence::OpSequence(OpSequence&&) noexcept = default;
OpSequence::~OpSequence() = default;

OpSequence::Call OpSequence::compile(const pb::Op& op) const {
  Call call{.op = &op, .chooses_block = op.type() == ir::kCondOp};
  if (!op.blocks().empty()) return call;
  try {
    call.handle = find_operator(op.type(), bindings_.extensions);
    call.runs_on_host = !bindings_.device.is_cpu() && is_host_only(*call.handle);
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

void OpSequence::run(Frame& frame, RandomStream& random, const std::atomic<bool>& stop,
                     const OpListener& listener) {
  for (size_t next = 0; next < calls_.size();) {
    const std::span<Call> segment(&calls_[next], std::max(calls_[next].graphed_calls, 1));
    next += segment.size();
    const bool is_replayed = segment[0].graphed && replay(segment, frame, random, stop);
    for (Call& call : segment) {
      if (is_replayed) {
        for (const int variable : call.releases) frame[variable].reset();
      } else {
        run_one(call, frame, random, stop);
      }
      if (listener) listener(*call.op);
    }
  }
}

void OpSequence::run_together(std::span<Frame> frames, RandomStream& random,
                              const std::atomic<bool>& stop) {
  for (Call& call : calls_) {
    if (call.handle && can_call_together(*call.handle, bindings_.device) &&
        invoke_together(call, frames)) {
      continue;
    }
    for (Frame& frame : frames) run_one(call, frame, random, stop);
  }
}

bool OpSequence::invoke_together(const Call& call, std::span<Frame> frames) {
  std::vector<Stack> stacks(frames.size());
  try {
    for (size_t i = 0; i < frames.size(); ++i) {
      for (const Operand& operand : call.operands) stacks[i].push_back(operand.load(frames[i]));
    }
    if (!call_together(*call.handle, stacks)) return false;
  } catch (const std::exception& error) {
    explain(*call.op, frames[0], error);
  }
  for (size_t i = 0; i < frames.size(); ++i) {
    store(call.op->results(0), std::move(stacks[i].at(0)), bindings_.slots, frames[i]);
    for (const int variable : call.releases) frames[i][variable].reset();
  }
  return true;
}

bool OpSequence::replay(std::span<Call> segment, Frame& frame, RandomStream& random,
                        const std::atomic<bool>& stop) {
  RandomStream after = random;
  std::set<uint64_t> seeds;
  for (const Call& call : segment) {
    const int ordinal = call.op->random_ordinal();
    if (ordinal != 0) seeds.insert(after.next_shared_seed(ordinal));
  }
  auto capture = [&](DeviceGraph& graph, Frame& scratch) {
    capturing_ = &graph;
    const auto end = c10::make_scope_exit([&] { capturing_ = nullptr; });
    for (Call& call : segment) run_one(call, scratch, random, stop);
  };
  if (seeds.size() > 1 ||
      !segment[0].graphed->run(frame, seeds.empty() ? 0 : *seeds.begin(), capture))
    return false;
  random = std::move(after);
  return true;
}

void OpSequence::run_one(Call& call, Frame& frame, RandomStream& random,
                         const std::atomic<bool>& stop) {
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

void OpSequence::invoke(const Call& call, Frame& frame, RandomStream& random) {
  const int ordinal = call.op->random_ordinal();
  const c10::Device device = call.runs_on_host ? c10::kCPU : bindings_.device;
  at::Generator generator;
  std::optional<BorrowedDefaultGenerator> borrowed;
  std::optional<BorrowedDefaultGenerator> borrowed_on_host;
  if (ordinal != 0 && capturing_ != nullptr) {
    generator = capturing_->seek(RandomStream::offset_of(ordinal));
  } else if (call.generator) {
    generator = call.runs_on_host ? bindings_.host_generator : bindings_.generator;
    seed_for(ordinal, random, generator);
  } else if (ordinal != 0) {
    borrowed.emplace(ordinal, random, device);
    // Python code may use either device's generator.
    if (!device.is_cpu() && has_trait(*call.op, ir::kPython))
      borrowed_on_host.emplace(-ordinal, random, c10::kCPU);
  }
  auto attempt = [&] {
    stack_.clear();
    for (const Operand& operand : call.operands) stack_.push_back(operand.load(frame));
    if (call.generator) stack_[*call.generator] = generator;
    call_kernel(call, frame);
  };
  // A kernel allocates before it writes or draws, so it can be called again.
  bindings_.cuda_graphs != nullptr ? bindings_.cuda_graphs->graphs.retry_without_graphs(attempt)
                                   : attempt();

  const auto& results = call.op->results();
  for (int i = 0; i < results.size(); ++i) {
    store(results[i], std::move(stack_.at(i)), bindings_.slots, frame);
  }
  stack_.clear();
  if (!bindings_.device.is_cpu()) restore_strides(*call.op, frame);
}

void OpSequence::call_kernel(const Call& call, Frame& frame) {
  if (call.op->by_rows()) return call_by_rows(*call.handle, stack_);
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

/// A GPU's kernel may choose other strides than the captured ones, which later views rely on.
void OpSequence::restore_strides(const pb::Op& op, Frame& frame) const {
  for (const int output : outputs_of(op)) {
    const pb::Variable& variable = bindings_.variables[output];
    at::Tensor& tensor = bindings_.slots[output].in(frame);
    const bool is_new = variable.storage() == output && op.type() != ir::kAssignOp;
    if (!is_new || !tensor.defined() || tensor.is_sparse() || has_captured_order(tensor, variable))
      continue;
    tensor = with_captured_layout(tensor, variable, false);
  }
}

void OpSequence::rejoin_aliases(const pb::Op& op, Frame& frame) const {
  std::map<int, std::vector<View>> by_storage;
  for (const int index : changes_of(op)) {
    const pb::Variable& variable = bindings_.variables[index];
    at::Tensor& tensor = bindings_.slots[index].in(frame);
    if (tensor.defined()) by_storage[variable.storage()].push_back({&tensor, &variable});
  }
  for (const auto& [storage, views] : by_storage) restore_aliasing(views);
}

void OpSequence::explain(const pb::Op& op, Frame& frame, const std::exception& error) const {
  // A guard's own message is already complete, and so is that of a collective that has lost a peer.
  if (const pb::Failure failure = to_failure(error);
      failure.kind() == pb::Failure::CAPTURE || failure.fatal()) {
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
