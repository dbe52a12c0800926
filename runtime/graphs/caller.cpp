#include "runtime/graphs/caller.h"

#include <algorithm>
#include <set>

#include "runtime/base/error.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/layout.h"

namespace tugline {

Caller::Caller(std::shared_ptr<Scope> root, std::vector<std::shared_ptr<Scope>> micro_scopes,
               int micro_steps, Layouts layouts)
    : root_(std::move(root)),
      micro_scopes_(std::move(micro_scopes)),
      micro_steps_(micro_steps),
      layouts_(std::move(layouts)) {}

at::Tensor Caller::input(const pb::ScopeLayout::Feed& wanted, const NamedTensors* feed,
                         int step) const {
  const std::string& name = wanted.variable().name();
  at::Tensor tensor;
  if (feed != nullptr && feed->contains(name)) tensor = feed->at(name);
  if (!tensor.defined() && !micro_scopes_.empty()) tensor = micro_scopes_[step]->find(name);
  if (!tensor.defined()) tensor = root_->find(name);
  if (!tensor.defined()) {
    if (wanted.reader().empty()) return tensor;
    throw Error(pb::Failure::CONFIG, wanted.reader(), " reads '", name,
                "', which no task before it makes, and which is in neither the feed nor a scope of "
                "micro-step ",
                step);
  }
  check_fits(tensor, wanted.variable());
  return with_captured_layout(moved_to(c10::kCPU, tensor), wanted.variable(), wanted.written());
}

std::map<int, BundlePtr> Caller::feeds(const std::vector<NamedTensors>& feed) const {
  if (!feed.empty() && std::ssize(feed) != micro_steps_) {
    throw Error(pb::Failure::CONFIG, "feed has ", feed.size(), " entries for ", micro_steps_,
                " micro-steps");
  }
  std::map<int, BundlePtr> bundles;
  std::set<std::string> known;
  for (const auto& [rank, layout] : layouts_)
    known.insert(layout.inputs().begin(), layout.inputs().end());
  for (const NamedTensors& tensors : feed) {
    for (const auto& [name, tensor] : tensors) {
      if (!known.contains(name))
        throw Error(pb::Failure::CONFIG, "cannot feed '", name, "': no task takes it as an input");
    }
  }
  for (const auto& [rank, layout] : layouts_) {
    const BundlePtr& bundle = bundles[rank] = make_bundle({});
    for (int step = 0; step < micro_steps_ && !layout.feeds().empty(); ++step) {
      for (const pb::ScopeLayout::Feed& wanted : layout.feeds()) {
        bundle->tensors.push_back(input(wanted, feed.empty() ? nullptr : &feed[step], step));
      }
    }
  }
  return bundles;
}

std::vector<std::string> Caller::fetches(const std::vector<std::string>& wanted) const {
  std::vector<std::string> names = wanted;
  if (micro_scopes_.empty()) return names;
  for (const auto& [rank, layout] : layouts_)
    names.insert(names.end(), layout.outputs().begin(), layout.outputs().end());
  return names;
}

std::vector<std::vector<at::Tensor>> Caller::collect(const std::vector<std::string>& wanted,
                                                     const TensorBundle& values) const {
  const std::vector<std::string> names = fetches(wanted);
  TUGLINE_CHECK(values.tensors.size() == names.size() * micro_steps_, "a run gave ",
                values.tensors.size(), " values");
  // All are copied first, since a value may be a micro scope's own tensor.
  std::vector<at::Tensor> copies;
  copies.reserve(values.tensors.size());
  for (const at::Tensor& value : values.tensors)
    copies.push_back(value.defined() ? copy_with_layout(value) : value);

  std::vector<std::vector<at::Tensor>> results(wanted.empty() ? 0 : micro_steps_);
  for (size_t i = 0; i < copies.size(); ++i) {
    const size_t step = i / names.size();
    const size_t column = i % names.size();
    if (column < wanted.size()) {
      results[step].push_back(copies[i]);
    } else if (copies[i].defined()) {
      micro_scopes_[step]->adopt(names[column], copies[i]);
    }
  }
  return results;
}

NamedTensors Caller::state(int rank) const {
  NamedTensors tensors;
  for (const pb::Variable& variable : layouts_.at(rank).state())
    tensors[variable.name()] = root_->state_for(variable);
  return tensors;
}

void Caller::write_back(int rank, const pb::StateNames& names, const TensorBundle& values) const {
  const auto& listed = layouts_.at(rank).changed();
  const std::set<std::string> changed(listed.begin(), listed.end());
  for (int i = 0; i < names.names_size(); ++i) {
    const at::Tensor& value = values.tensors.at(i);
    if (!root_->find(names.names(i)).is_same(value)) {
      root_->set(names.names(i), value);
    } else if (changed.contains(names.names(i))) {
      // Kernels run below the dispatch key that bumps version counters.
      value.unsafeGetTensorImpl()->bump_version();
    }
  }
}

}  // namespace tugline
