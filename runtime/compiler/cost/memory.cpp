#include "runtime/compiler/cost/memory.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "runtime/collective/bucket_queue.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/size_limits.h"

namespace tugline {
namespace {

constexpr std::string_view kPythonStepOp = "tugline_python::step";
// torch.optim's updates of one parameter hold about this many temporaries of its size.
constexpr int64_t kPythonUpdateTemporaries = 2;
// What a CPU's process holds besides tensors: the code of each kind of op, each op of its programs,
// and on rank 0 what is left of the capture of each op of any rank.
constexpr int64_t kCodeBytesOfAnOpType = 300 << 10;
constexpr int64_t kCodeBytesOfConvolution = 8 << 20;
constexpr int64_t kProgramBytesOfAnOp = 3 << 10;
constexpr int64_t kCaptureBytesOfAnOp = 16 << 10;
// Even the smallest job has those, so beyond this share of the tensors they count as an idle
// rank's.
constexpr int64_t kProgramShareDivisor = 8;

/// Returns the bytes of those variables that have a storage of their own.
int64_t own_bytes(const std::vector<int>& indices, const Variables& variables) {
  int64_t bytes = 0;
  for (const int index : indices) {
    if (variables[index].storage() == index) bytes += byte_count(variables[index]);
  }
  return bytes;
}

int64_t total_bytes(const std::vector<int>& indices, const Variables& variables) {
  int64_t bytes = 0;
  for (const int index : indices) bytes += byte_count(variables[index]);
  return bytes;
}

/// Follows what a body's collectives with its replicas hold beside its ops: the weights that are
/// gathered ahead of their use, and the gradients that have not been reduced yet.
class CollectiveMemory {
 public:
  CollectiveMemory(const pb::Body& body, const Variables& variables) : variables_(variables) {
    for (const pb::Op& op : body.ops()) {
      if (op.type() == ir::kGatherWeightOp) ungathered_.push_back(argument_bytes(op, 0));
    }
  }

  int64_t bytes() const { return ahead_ + std::reduce(gradients_.begin(), gradients_.end()); }

  void before(const pb::Op& op) {
    if (op.type() != ir::kGatherWeightOp) return;
    ungathered_.pop_front();
    ahead_ = 0;
    for (const int64_t weight : ungathered_) {
      if (ahead_ > 0 && ahead_ + weight > kBucketBytes) break;
      ahead_ += weight;
    }
    // This gather began with the one before, and collectives end in the order in which they begin.
    gradients_.erase(gradients_.begin(),
                     gradients_.end() - std::min(std::ssize(gradients_), since_gather_));
    since_gather_ = 0;
  }

  void after(const pb::Op& op) {
    if (op.type() != ir::kReduceScatterOp) return;
    int64_t older = std::reduce(gradients_.begin(), gradients_.end());
    const int64_t latest = argument_bytes(op, 1);
    for (; older > kMostGradientBytesInFlight; gradients_.pop_front()) older -= gradients_.front();
    gradients_.push_back(latest);
    ++since_gather_;
  }

 private:
  int64_t argument_bytes(const pb::Op& op, int index) const {
    return byte_count(variables_[op.arguments(index).variable()]);
  }

  const Variables& variables_;
  std::deque<int64_t> ungathered_;
  std::deque<int64_t> gradients_;
  int64_t ahead_ = 0;
  ptrdiff_t since_gather_ = 0;
};

/// Follows the memory of one frame through its bodies, in their order.
class FrameMemory {
 public:
  FrameMemory(const Variables& variables, Processor processor)
      : variables_(variables), processor_(processor) {}

  void follow(const pb::Body& body) {
    temporaries = allocated = {};
    task_ = body.task();
    std::unordered_map<int, int> last_uses;
    for (int i = 0; i < body.ops_size(); ++i) {
      for (const int variable : variables_of(body.ops(i))) last_uses[variable] = i;
    }
    for (const pb::Channel& channel : body.sends()) {
      for (const int variable : channel.variables()) last_uses.erase(variable);
    }
    std::vector<std::vector<int>> frees_after(body.ops_size());
    for (const int variable : body.frees()) {
      if (last_uses.contains(variable)) frees_after[last_uses[variable]].push_back(variable);
    }

    for (const pb::Channel& channel : body.receives()) {
      for (const int variable : channel.variables()) hold(variable, /*is_received=*/true);
    }
    CollectiveMemory collectives(body, variables_);
    for (int i = 0; i < body.ops_size(); ++i) {
      const pb::Op& op = body.ops(i);
      for (const int variable : outputs_of(op)) hold(variable, /*is_received=*/false);
      follow_gathered_weight(op);
      collectives.before(op);
      allocated.peak = std::max(allocated.peak, allocated.kept + collectives.bytes() +
                                                    scratch_bytes(op, variables_, processor_));
      collectives.after(op);
      for (const int variable : frees_after[i]) drop(variable);
    }
    for (const int variable : body.frees()) drop(variable);
  }

  /// These describe the latest body. The second adds kernels' scratch memory, and leaves out what a
  /// CPU receives, which stays in the link's buffer.
  Footprint temporaries;
  Footprint allocated;
  /// For each storage that has been freed, the task that did so.
  std::map<int, int64_t> last_holders;
  /// The caller lists the weights that are whole only from a gather to a release.
  std::set<int> released;

 private:
  struct Storage {
    std::unordered_set<int> views;
    bool is_allocated = false;
  };

  void follow_gathered_weight(const pb::Op& op) {
    const bool gathers = op.type() == ir::kGatherWeightOp;
    if (!gathers && op.type() != ir::kReleaseWeightOp) return;
    const int whole = op.arguments(0).variable();
    if (!released.contains(whole) || gathers == gathered_.contains(whole)) return;
    gathers ? static_cast<void>(gathered_.insert(whole))
            : static_cast<void>(gathered_.erase(whole));
    allocated.kept += (gathers ? 1 : -1) * byte_count(variables_[whole]);
  }

  void hold(int variable, bool is_received) {
    const int index = variables_[variable].storage();
    Storage& storage = storages_[index];
    if (storage.views.empty()) {
      storage.is_allocated = !is_received || processor_ == Processor::kGpu;
      change(index, 1);
    }
    storage.views.insert(variable);
  }

  void drop(int variable) {
    const int index = variables_[variable].storage();
    Storage& storage = storages_[index];
    if (storage.views.erase(variable) == 0 || !storage.views.empty()) return;
    change(index, -1);
    last_holders[index] = task_;
  }

  void change(int storage, int sign) {
    if (variables_[storage].kind() != pb::Variable::TEMPORARY) return;
    const int64_t bytes = sign * byte_count(variables_[storage]);
    temporaries.peak = std::max(temporaries.peak, temporaries.kept += bytes);
    if (storages_[storage].is_allocated)
      allocated.peak = std::max(allocated.peak, allocated.kept += bytes);
  }

  const Variables& variables_;
  Processor processor_;
  int64_t task_ = 0;
  std::unordered_map<int, Storage> storages_;
  std::set<int> gathered_;
};

int64_t block_scratch_bytes(const pb::Op& op, const Variables& variables, Processor processor) {
  int64_t most = 0;
  for (const pb::Block& block : op.blocks()) {
    pb::Body body;
    *body.mutable_ops() = block.ops();
    for (const pb::Op& inner : block.ops()) {
      for (const int output : outputs_of(inner)) body.add_frees(output);
    }
    FrameMemory frame(variables, processor);
    frame.follow(body);
    most = std::max(most, frame.allocated.peak - own_bytes(outputs_of(op), variables));
  }
  return most;
}

}  // namespace

int64_t scratch_bytes(const pb::Op& op, const Variables& variables, Processor processor) {
  if (!op.blocks().empty()) return block_scratch_bytes(op, variables, processor);
  auto argument = [&](int index) -> const pb::Variable& {
    return variables[op.arguments(index).variable()];
  };
  if (op.type() == kPythonStepOp) {
    int64_t largest = 0;
    for (const pb::Value& gradient : op.arguments(1).list().items())
      largest = std::max(largest, byte_count(variables[gradient.variable()]));
    return kPythonUpdateTemporaries * largest;
  }
  if (op.type() == "tugline::adam_") {
    const bool is_fused = op.arguments(5).boolean() &&
                          (processor == Processor::kGpu || !argument(1).dtype().ends_with("16"));
    return is_fused ? 0 : byte_count(argument(1));
  }
  if (op.type() == ir::kHeadLossOp) {
    const bool on_gpu = processor == Processor::kGpu;
    const pb::Variable& weight = argument(ir::HeadLossArgument::kWeight);
    const int64_t element = byte_count(weight) / std::max<int64_t>(element_count(weight), 1);
    const bool is_capped = !is_literal(op.arguments(ir::HeadLossArgument::kCap), 0);
    // Beside the logits lies their softmax, unless a CPU can compute it in place.
    const int64_t softmax = on_gpu || element != 4 ? std::max<int64_t>(element, 4) : 0;
    const int64_t logits = head_chunk_rows(element_count(argument(ir::HeadLossArgument::kTarget)),
                                           weight.sizes(1), on_gpu) *
                           weight.sizes(0);
    const int64_t product = element < 4 && op.role() == pb::BACKWARD ? byte_count(weight) : 0;
    return logits * (is_capped ? 2 : 1) * element + std::max(logits * softmax, product);
  }
  // libtorch's 16-bit matmul cannot add to a float32 sum, so its product is a temporary.
  if (op.type() == ir::kAddMatmulOp && argument(0).dtype() != argument(1).dtype())
    return byte_count(argument(0)) / 2;
  // It computes a plain softmax, and then clears the rows that are masked throughout.
  if (op.type() == "aten::_safe_softmax") return byte_count(argument(0));
  // oneDNN copies the operands into a layout of its own, and the results back.
  if (processor == Processor::kCpu && has_trait(op, ir::kConvolution))
    return total_bytes(inputs_of(op), variables);
  return 0;
}

int64_t peak_bound(const pb::Program& program, int micro_batches) {
  // These cover an optimiser's state, and copies in messages and collectives.
  constexpr int64_t kCopiesOfState = 8;
  constexpr int64_t kCopiesOfTemporaries = 4;
  int64_t bytes = 0;
  for (const pb::Variable& variable : program.variables()) {
    bytes += byte_count(variable) *
             (is_persistent(variable) ? kCopiesOfState : kCopiesOfTemporaries * micro_batches);
  }
  return bytes + bytes / kProgramShareDivisor;
}

int64_t message_bytes(const pb::Channel& channel, const Variables& variables) {
  std::map<int, int64_t> by_storage;
  for (const int index : channel.variables()) {
    const pb::Variable& variable = variables[index];
    int64_t& bytes = by_storage[variable.storage()];
    bytes = std::min(bytes + byte_count(variable), byte_count(variables[variable.storage()]));
  }
  int64_t total = 0;
  for (const auto& [storage, bytes] : by_storage) total += bytes;
  return total;
}

void MemoryModel::Level::add(const Footprint& footprint) {
  peak = std::max(peak, now + footprint.peak);
  now += footprint.kept;
}

MemoryModel::MemoryModel(const Topology& topology, int ranks, Processor processor,
                         const pb::Optimizer& optimizer)
    : topology_(topology), processor_(processor), ranks_(ranks), tasks_(topology.size()) {
  int group = 0;
  for (const pb::Optimizer::Member& member : optimizer.members()) {
    for (int own = 0; own < member.moments_size(); ++own) {
      for (const std::string& name : optimizer.groups(group + own).names())
        moments_[name] = member.moments(own);
    }
    group += member.group_count();
  }
}

void MemoryModel::add(const pb::RankProgram& program, int micro_batches) {
  if (program.bodies().empty()) return;
  const Variables& variables = program.variables();
  FrameMemory frame(variables, processor_);
  Rank& first = ranks_[topology_.task(topology_.index_of(program.bodies(0).task())).rank()];
  for (const pb::Body& body : program.bodies()) {
    for (const pb::Op& op : body.ops()) {
      if (op.type() != ir::kReleaseWeightOp && op.type() != ir::kReduceScatterOp) continue;
      const int index = op.arguments(0).variable();
      const std::string& name = variables[index].name();
      first.state.try_emplace(name, 0);
      if (op.type() == ir::kReleaseWeightOp) {
        frame.released.insert(index);
      } else if (const std::string parameter = name.substr(0, name.rfind('@'));
                 !first.state.contains(parameter)) {
        first.updated_elsewhere.insert(parameter);
      }
    }
  }
  std::set<std::pair<int, int>> inputs;
  for (const pb::Body& body : program.bodies()) {
    const int task = topology_.index_of(body.task());
    const int rank = topology_.task(task).rank();
    frame.follow(body);
    // A task may have a body for each micro-batch, and another for the whole step.
    if (frame.temporaries.peak != 0 || frame.temporaries.kept != 0)
      tasks_[task].activations = frame.temporaries;
    if (frame.allocated.peak != 0 || frame.allocated.kept != 0)
      tasks_[task].allocated = frame.allocated;
    for (const pb::Op& op : body.ops()) {
      add_state(op, variables, ranks_[rank]);
      if (processor_ == Processor::kCpu) {
        const bool is_new = ranks_[rank].op_types.insert(op.type()).second;
        const int64_t code =
            has_trait(op, ir::kConvolution) ? kCodeBytesOfConvolution : kCodeBytesOfAnOpType;
        ranks_[rank].program_bytes += kProgramBytesOfAnOp + (is_new ? code : 0);
        ranks_[0].program_bytes += kCaptureBytesOfAnOp;
      }
      for (const int input : inputs_of(op)) {
        if (variables[input].kind() == pb::Variable::CONSTANT) inputs.emplace(rank, input);
      }
    }
  }
  for (const auto& [rank, constant] : inputs)
    ranks_[rank].fixed_bytes += byte_count(variables[constant]);
  first.fixed_bytes +=
      micro_batches * total_bytes({program.feeds().begin(), program.feeds().end()}, variables) +
      total_bytes({program.written_state().begin(), program.written_state().end()}, variables);
  add_messages(program, frame.last_holders);
}

void MemoryModel::add_state(const pb::Op& op, const Variables& variables, Rank& rank) const {
  if (op.role() == pb::OPTIMIZE) {
    for (const pb::Block& block : op.blocks()) {
      for (const pb::Op& inner : block.ops()) add_state(inner, variables, rank);
    }
    if (!op.blocks().empty()) return;
  }
  // A pass has the first replica's shards, and this one may have none of a parameter.
  if (op.type() == ir::kGatherWeightOp && rank.updated_elsewhere.contains(op.arguments(2).text()))
    rank.state.try_emplace(op.arguments(2).text(), 0);
  const bool is_python = op.type() == kPythonStepOp;
  if (is_python || op.type() == "tugline::adam_" || op.type() == "tugline::sgd_") {
    const auto& entries = op.arguments(is_python ? 3 : 2).list().items();
    for (int entry = 0; entry < entries.size(); ++entry) {
      const int64_t bytes = entry_bytes(op, entry, variables);
      if (rank.state.emplace(variables[entries[entry].variable()].name(), bytes).second)
        rank.optimizer_bytes += bytes;
    }
  }
  for (const int index : variables_of(op)) {
    const pb::Variable& variable = variables[index];
    if (is_persistent(variable)) rank.state.try_emplace(variable.name(), byte_count(variable));
  }
}

int64_t MemoryModel::entry_bytes(const pb::Op& op, int entry, const Variables& variables) const {
  auto item = [&](int argument) -> const pb::Variable& {
    return variables[op.arguments(argument).list().items(entry).variable()];
  };
  const bool is_python = op.type() == kPythonStepOp;
  const pb::Variable& state = item(is_python ? 3 : 2);
  const auto known = moments_.find(state.name().substr(0, state.name().rfind('@')));
  const double moments = known != moments_.end() ? known->second : 0;
  if (is_python) {
    const double copies = moments + (item(0).has_master_weight() ? 1 : 0);
    return static_cast<int64_t>(copies * static_cast<double>(byte_count(item(1))));
  }
  // These two exist only if the hyperparameters ask for them.
  const bool is_unused = (state.name().ends_with("@momentum_buffer") && moments < 1) ||
                         (state.name().ends_with("@max_exp_avg_sq") && moments < 3);
  return is_unused ? 0 : byte_count(state);
}

void MemoryModel::add_messages(const pb::RankProgram& program,
                               const std::map<int, int64_t>& last_holders) {
  if (processor_ == Processor::kGpu) return;
  std::map<int64_t, int> order;
  for (int i = 0; i < program.bodies_size(); ++i) order[program.bodies(i).task()] = i;
  for (const pb::Body& body : program.bodies()) {
    const int rank = topology_.task(topology_.index_of(body.task())).rank();
    for (const pb::Channel& channel : body.receives()) {
      const int sender = topology_.index_of(channel.peer());
      const int64_t bytes = message_bytes(channel, program.variables());
      Buffers& buffers = buffers_[{topology_.task(sender).rank(), rank,
                                   std::bit_width(static_cast<uint64_t>(bytes))}];
      buffers.bytes_each = std::max(buffers.bytes_each, bytes);
      tasks_[sender].fills.push_back(&buffers);

      // The buffer is free once all of its tensors are, or else at the end of the step.
      int last = 0;
      for (const int index : channel.variables()) {
        const pb::Variable& variable = program.variables(index);
        if (is_persistent(variable)) ranks_[rank].received.insert(variable.name());
        const auto holder = last_holders.find(variable.storage());
        last = std::max(
            last, holder != last_holders.end() ? order.at(holder->second) : program.bodies_size());
      }
      if (last < program.bodies_size())
        tasks_[topology_.index_of(program.bodies(last).task())].frees.push_back(&buffers);
    }
  }
}

void MemoryModel::fire(int task) {
  const Task& fired = tasks_[task];
  Rank& rank = ranks_[topology_.task(task).rank()];
  rank.activations.add(fired.activations);
  rank.allocated.add(fired.allocated);
  for (Buffers* buffers : fired.fills) buffers->count.add({1, 1});
  for (Buffers* buffers : fired.frees) buffers->count.add({0, -1});
}

void MemoryModel::fill(pb::CostEstimate& estimate) const {
  // Both ends of a link map its buffers, which stay resident when they are idle.
  std::vector<int64_t> in_links(ranks_.size());
  for (const auto& [kind, buffers] : buffers_) {
    for (const int end : {std::get<0>(kind), std::get<1>(kind)})
      in_links[end] += buffers.count.peak * buffers.bytes_each;
  }
  for (int index = 0; index < std::ssize(ranks_); ++index) {
    const Rank& rank = ranks_[index];
    int64_t bytes = rank.fixed_bytes + rank.allocated.peak + in_links[index];
    for (const auto& [name, size] : rank.state) {
      if (!rank.received.contains(name)) bytes += size;
    }
    pb::CostEstimate::Rank& entry = *estimate.mutable_ranks(index);
    entry.set_activation_bytes(rank.activations.peak);
    entry.set_optimizer_bytes(rank.optimizer_bytes);
    entry.set_peak_bytes(bytes + std::min(rank.program_bytes, bytes / kProgramShareDivisor));
  }
}

}  // namespace tugline
