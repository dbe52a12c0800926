#include "runtime/program/program.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <set>
#include <span>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/exec/executor.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/ir/graph.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"
#include "runtime/tensor/layout.h"

namespace tugline {
namespace {

/// Capture sees a kernel's scratch memory, such as that of oneDNN's LSTM, as empty.
bool is_workspace(const pb::Variable& variable) {
  return variable.kind() == pb::Variable::TEMPORARY && element_count(variable) == 0;
}

void check_feed(const at::Tensor& tensor, const pb::Variable& variable) {
  const bool is_unfilled = variable.lazy() && tensor.numel() == 0;
  is_workspace(variable) || is_unfilled ? check_dense(tensor, variable.name())
                                        : check_fits(tensor, variable);
}

/// Runs the one body of `part`, and undoes its writes to buffers if that fails.
std::vector<at::Tensor> execute(pb::RankProgram part, State& state,
                                std::span<const at::Tensor> feeds, RandomStream& random,
                                c10::Device device) {
  const auto executor = make_executor(std::move(part), state, {.device = device});
  Frame frame;
  executor->open(frame, feeds);
  std::vector<std::pair<at::Tensor, at::Tensor>> saved;
  for (const at::Tensor* written : executor->written_state()) {
    saved.emplace_back(*written, written->clone());
  }
  const RandomStream random_before = random;
  try {
    executor->run(0, frame, random, false);
  } catch (...) {
    for (auto& [written, before] : saved) written.copy_(before);
    random = random_before;
    throw;
  }
  std::vector<at::Tensor> fetched;
  executor->fetch(frame, fetched);
  return fetched;
}

}  // namespace

Program::Program(pb::Program description, NamedTensors initial_state)
    : description_(std::make_shared<pb::Program>(std::move(description))),
      initial_state_(std::make_shared<NamedTensors>(std::move(initial_state))) {}

std::vector<std::string> Program::names_of(const std::vector<int>& variables) const {
  std::vector<std::string> names;
  names.reserve(variables.size());
  for (const int index : variables) names.push_back(description_->variables(index).name());
  return names;
}

int Program::index_of(const std::string& name, const char* use) const {
  const auto& synonyms = description_->synonyms();
  const auto synonym = std::ranges::find(synonyms, name, &pb::Synonym::name);
  const auto& variables = description_->variables();
  const auto found = std::ranges::find(
      variables, synonym == synonyms.end() ? name : synonym->same_as(), &pb::Variable::name);
  if (found == variables.end()) {
    throw Error(pb::Failure::CONFIG, "cannot ", use, " '", name,
                "': the program has no variable of that name");
  }
  return static_cast<int>(found - variables.begin());
}

Program Program::select(const std::vector<int>& ops) const {
  const pb::Program& whole = *description_;
  // The variables keep their indices, so that their storages stay the same in every part.
  pb::Program part;
  *part.mutable_variables() = whole.variables();
  *part.mutable_extensions() = whole.extensions();
  part.set_origin(whole.origin());
  part.set_seed(whole.seed());
  std::set<int> named;
  for (const int index : ops) {
    if (index < 0 || index >= whole.ops_size()) {
      throw Error(pb::Failure::CONFIG, "the program has no op ", index);
    }
    for (const int variable : variables_of(*part.add_ops() = whole.ops(index)))
      named.insert(variable);
  }
  for (const int feed : whole.feeds()) {
    if (named.contains(feed)) part.add_feeds(feed);
  }
  for (const int fetch : whole.fetches()) {
    if (named.contains(fetch)) part.add_fetches(fetch);
  }
  NamedTensors state;
  for (const int index : named) {
    const auto entry = initial_state_->find(whole.variables(index).name());
    if (entry != initial_state_->end()) state.insert(*entry);
  }
  for (const pb::Synonym& synonym : whole.synonyms()) {
    if (state.contains(synonym.same_as())) *part.add_synonyms() = synonym;
  }
  return {std::move(part), std::move(state)};
}

std::shared_ptr<Scope> Program::new_scope() const {
  auto scope = std::make_shared<Scope>();
  initialise(*scope);
  return scope;
}

void Program::initialise(Scope& scope) const {
  for (const auto& [name, tensor] : *initial_state_) {
    if (!scope.find(name).defined()) scope.set(name, tensor);
  }
  for (const pb::Op& op : description_->ops()) {
    for (const int written : op.writes()) {
      const pb::Variable& variable = description_->variables(written);
      if (variable.lazy() && is_persistent(variable) && !scope.find(variable.name()).defined())
        scope.state_for(variable);
    }
  }
  for (const pb::Synonym& synonym : description_->synonyms()) scope.add_synonym(synonym);
}

std::vector<at::Tensor> Program::run(Scope& scope, const NamedTensors& feed,
                                     const std::vector<std::string>& fetch,
                                     c10::Device device) const {
  // The caller's inference mode and autocast applied to the capture, and must not apply again.
  const c10::InferenceMode ordinary_tensors(false);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::DeviceGuard on_device(device);
  const Variables& variables = description_->variables();
  const ir::Graph graph(*description_);
  const std::vector<int> reads = graph.live_ins();
  const std::vector<int> writes = graph.definitions();

  std::map<int, at::Tensor> given;
  for (const auto& [name, tensor] : feed) {
    const int index = index_of(name, "feed");
    check_feed(tensor, variables[index]);
    given[index] = tensor;
  }
  initialise(scope);
  for (const int input : reads) {
    const pb::Variable& variable = variables[input];
    if (is_persistent(variable) || given.contains(input)) continue;
    const at::Tensor& found = given[input] = scope.find(variable.name());
    if (!found.defined()) {
      throw Error(pb::Failure::CONFIG, "the program reads '", variable.name(),
                  "', and feed lacks it");
    }
    check_fits(found, variable);
  }

  pb::RankProgram part;
  std::set<int> used(reads.begin(), reads.end());
  used.insert(writes.begin(), writes.end());
  for (const std::string& name : fetch) {
    const int index = index_of(name, "fetch");
    if (!used.contains(index) && !given.contains(index) && !is_persistent(variables[index])) {
      throw Error(pb::Failure::CONFIG, "cannot fetch '", name, "': no op of this part makes it");
    }
    part.add_fetches(index);
  }
  used.insert(part.fetches().begin(), part.fetches().end());

  std::vector<at::Tensor> feeds;
  for (const auto& [index, tensor] : given) {
    const pb::Variable& variable = variables[index];
    if (is_persistent(variable)) {
      scope.set(variable.name(), tensor);
      continue;
    }
    if (variable.lazy() && tensor.numel() != element_count(variable)) continue;
    part.add_feeds(index);
    const bool is_written = graph.is_written(index) || is_workspace(variable);
    feeds.push_back(with_captured_layout(moved_to(device, tensor), variable, is_written));
  }
  State state;
  for (const int index : used) {
    const pb::Variable& variable = variables[index];
    if (is_persistent(variable))
      state[variable.name()] = scope.state_for(variable, home_of(variable.name(), device));
  }

  *part.mutable_variables() = variables;
  *part.mutable_extensions() = description_->extensions();
  for (const int buffer : graph.written_buffers()) part.add_written_state(buffer);
  *part.add_bodies()->mutable_ops() = description_->ops();
  const std::vector<int> fetches(part.fetches().begin(), part.fetches().end());
  std::vector<at::Tensor> fetched =
      execute(std::move(part), state, feeds, scope.random(description_->seed()), device);

  for (const int index : writes) {
    // Kernels run below the dispatch key that bumps version counters, and autograd relies on those.
    if (is_persistent(variables[index]))
      state[variables[index].name()].unsafeGetTensorImpl()->bump_version();
  }
  for (size_t i = 0; i < fetched.size(); ++i) {
    const pb::Variable::Kind memory = variables[variables[fetches[i]].storage()].kind();
    const bool is_shared = memory != pb::Variable::TEMPORARY && memory != pb::Variable::FEED;
    if (is_shared && fetched[i].defined()) fetched[i] = copy_with_layout(fetched[i]);
    if (const pb::Variable& variable = variables[fetches[i]];
        variable.lazy() && !fetched[i].defined()) {
      fetched[i] = at::empty({0}, at::dtype(parse_dtype(variable.dtype())).device(device));
    }
  }
  return fetched;
}

}  // namespace tugline
