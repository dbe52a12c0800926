#include "runtime/exec/executor.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <set>

#include "runtime/base/error.h"
#include "runtime/exec/constants.h"
#include "runtime/exec/cuda_graphs.h"
#include "runtime/exec/operators.h"
#include "runtime/ir/traits.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"
#include "runtime/tensor/finite.h"
#include "runtime/tensor/selected_rows.h"

namespace tugline {
namespace {

/// The variables that a body's ops may free. What the body sends must last until `release`.
std::vector<int> freed_by_ops(const pb::Body& body) {
  std::set<int> frees(body.frees().begin(), body.frees().end());
  for (const pb::Channel& channel : body.sends()) {
    for (const int sent : channel.variables()) frees.erase(sent);
  }
  return {frees.begin(), frees.end()};
}

/// Whether some op of the rank may write to what the channel carries, once `sender` has run.
bool may_change(const pb::Channel& channel, const pb::Body& sender,
                const pb::RankProgram& program) {
  if (channel.stable()) return false;
  std::set<int> storages;
  for (const int sent : channel.variables()) storages.insert(program.variables(sent).storage());
  for (const pb::Body& body : program.bodies()) {
    // Memory that the sender makes is new each time that it runs.
    std::set<int> fresh;
    for (const pb::Op& op : body.ops()) {
      for (const int changed : changes_of(op)) {
        const int storage = program.variables(changed).storage();
        if (storages.contains(storage) && !fresh.contains(storage)) return true;
      }
      if (&body != &sender) continue;
      for (const int output : outputs_of(op)) fresh.insert(output);
    }
  }
  return false;
}

/// A stage's weights are tensors of their own, so cuDNN packs them for each call. torch would warn
/// of that each time, with advice that the user cannot follow.
class QuietRnnWarning final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    if (!warning.msg().starts_with("RNN module weights")) next_->process(warning);
  }

 private:
  c10::WarningHandler* next_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace

Executor::Executor(pb::RankProgram program, State& state, GraphCache* graphs)
    : program_(std::move(program)),
      device_(program_.device().empty() ? c10::Device(c10::kCPU) : c10::Device(program_.device())),
      constants_(program_.variables_size()),
      cuda_graphs_(graphs != nullptr ? std::make_unique<CudaGraphContext>(*graphs, program_)
                                     : nullptr),
      bindings_{
          program_.variables(),     program_.extensions(), {}, device_, new_generator(device_),
          new_generator(c10::kCPU), cuda_graphs_.get()} {
  for (int i = 0; i < program_.variables_size(); ++i) {
    const pb::Variable& variable = program_.variables(i);
    Slot& slot = bindings_.slots.emplace_back(Slot{.index = i});
    if (variable.kind() == pb::Variable::CONSTANT) {
      slot.fixed = &(constants_[i] = moved_to(device_of(i), to_tensor(variable)));
    } else if (is_persistent(variable)) {
      slot.fixed = &state[variable.name()];
      if (slot.fixed->defined()) continue;
      const auto options = at::dtype(parse_dtype(variable.dtype())).device(device_of(i));
      *slot.fixed = variable.sparse() ? no_rows(options) : at::empty({0}, options);
    }
  }
  for (const int variable : program_.written_state()) {
    written_state_.push_back(bindings_.slots.at(variable).fixed);
  }
  for (const pb::Body& body : program_.bodies()) {
    bodies_.emplace(body.task(), CompiledBody{body, {body.ops(), freed_by_ops(body), bindings_}});
    for (const pb::Channel& channel : body.sends()) {
      if (may_change(channel, body, program_)) changing_channels_.insert(&channel);
    }
  }
}

Executor::~Executor() = default;

c10::Device Executor::device_of(int variable) const {
  return program_.variables(variable).device() == pb::Variable::HOST ? c10::kCPU : device_;
}

std::vector<bool> Executor::feeds_for_gpu() const {
  std::vector<bool> flags;
  for (const int feed : program_.feeds()) flags.push_back(!device_of(feed).is_cpu());
  return flags;
}

const pb::Body& Executor::body_of(int64_t task) const {
  const auto found = bodies_.find(task);
  return found == bodies_.end() ? pb::Body::default_instance() : found->second.body;
}

void Executor::open(Frame& frame, std::span<const at::Tensor>& feeds) const {
  TUGLINE_CHECK(std::ssize(feeds) >= program_.feeds_size(), "a run has too few feeds");
  frame.resize(bindings_.slots.size());
  for (int i = 0; i < program_.feeds_size(); ++i) {
    const at::Tensor& feed = feeds[i];
    const bool stays = !feed.defined() || (feed.is_cpu() && feed.dim() == 0);
    frame[program_.feeds(i)] = stays ? feed : moved_to(device_of(program_.feeds(i)), feed);
  }
  feeds = feeds.subspan(program_.feeds_size());
}

void Executor::receive(int64_t task, int64_t peer, const TensorBundle& bundle, Frame& frame) const {
  const auto& channels = body_of(task).receives();
  const auto channel = std::ranges::find(channels, peer, &pb::Channel::peer);
  TUGLINE_CHECK(
      channel != channels.end() && channel->variables_size() == std::ssize(bundle.tensors), "task ",
      task, " received unexpected tensors from task ", peer);
  for (int i = 0; i < channel->variables_size(); ++i) {
    const at::Tensor& tensor = bundle.tensors[i];
    if (tensor.defined()) bindings_.slots[channel->variables(i)].in(frame) = tensor;
  }
}

bool Executor::has_ops(int64_t task) const {
  const pb::Body& body = body_of(task);
  return !body.ops().empty() || body.has_condition();
}

bool Executor::updates() const {
  return std::ranges::any_of(program_.bodies(), [](const pb::Body& body) {
    return std::ranges::count(body.ops(), pb::OPTIMIZE, &pb::Op::role) > 0;
  });
}

void Executor::run(int64_t task, Frame& frame, RandomStream& random, const std::atomic<bool>& stop,
                   bool stops_at_nan) {
  const auto found = bodies_.find(task);
  if (found == bodies_.end()) return;
  // Grad mode stays on: some kernels, such as oneDNN's LSTM, keep what backward needs only then.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::optional<QuietRnnWarning> quiet;
  if (!device_.is_cpu()) quiet.emplace();
  OpListener after_op;
  if (stops_at_nan) after_op = [&](const pb::Op& op) { refuse_nan(op, frame); };
  found->second.calls.run(frame, random, stop, after_op);
}

void Executor::refuse_nan(const pb::Op& op, Frame& frame) const {
  // Uninitialised memory and its views may hold NaNs. An optimiser's update cannot be undone.
  if (has_trait(op, ir::kUninitialised) || op.role() == pb::OPTIMIZE) return;
  std::vector<int> made = outputs_of(op);
  std::erase_if(made, [&](int index) { return program_.variables(index).storage() != index; });
  std::ranges::copy(op.writes(), std::back_inserter(made));
  for (const int index : made) {
    const at::Tensor& tensor = bindings_.slots[index].in(frame);
    if (tensor.defined() && has_nan(tensor))
      throw Error(pb::Failure::NOT_FINITE, "the first NaN comes from ", describe(op));
  }
}

void Executor::list_checked(int64_t task, Frame& frame, std::vector<at::Tensor>& tensors,
                            std::vector<const pb::Variable*>& variables) const {
  for (const int index : body_of(task).finite()) {
    tensors.push_back(bindings_.slots[index].in(frame));
    variables.push_back(&program_.variables(index));
  }
}

bool Executor::condition(int64_t task, Frame& frame) const {
  const int index = body_of(task).condition();
  const at::Tensor& flags = bindings_.slots.at(index).in(frame);
  if (!flags.defined() || flags.numel() == 0) {
    throw Error(pb::Failure::OP, "a Cond reads '", program_.variables(index).name(),
                "', which has no value in this micro-batch");
  }
  return *moved_to(c10::kCPU, flags).const_data_ptr<bool>();
}

BundlePtr Executor::pack(int64_t task, int64_t peer, Frame& frame) const {
  const auto& channels = body_of(task).sends();
  const auto channel = std::ranges::find(channels, peer, &pb::Channel::peer);
  if (channel == channels.end()) return nullptr;
  auto bundle = std::make_shared<TensorBundle>(
      TensorBundle{{}, channel->whole_storages(), changing_channels_.contains(&*channel)});
  bundle->tensors.reserve(channel->variables_size());
  for (const int variable : channel->variables()) {
    bundle->tensors.push_back(bindings_.slots[variable].in(frame));
  }
  return bundle;
}

void Executor::release(int64_t task, Frame& frame) const {
  for (const int variable : body_of(task).frees()) frame[variable].reset();
}

std::vector<at::Tensor> Executor::run_once(std::span<const at::Tensor> feeds, RandomStream random,
                                           const std::atomic<bool>& stop) {
  Frame frame;
  open(frame, feeds);
  run(0, frame, random, stop);
  std::vector<at::Tensor> fetched;
  fetch(frame, fetched);
  return fetched;
}

std::vector<at::Tensor> Executor::run_together(std::span<const at::Tensor> feeds, size_t runs,
                                               RandomStream random, const std::atomic<bool>& stop) {
  if (runs == 1) return run_once(feeds, std::move(random), stop);
  std::vector<Frame> frames(runs);
  for (Frame& frame : frames) open(frame, feeds);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::optional<QuietRnnWarning> quiet;
  if (!device_.is_cpu()) quiet.emplace();
  bodies_.at(0).calls.run_together(frames, random, stop);
  std::vector<at::Tensor> fetched;
  for (Frame& frame : frames) fetch(frame, fetched);
  return fetched;
}

void Executor::fetch(Frame& frame, std::vector<at::Tensor>& fetched) const {
  for (const int variable : program_.fetches()) {
    fetched.push_back(bindings_.slots[variable].in(frame));
  }
}

}  // namespace tugline
