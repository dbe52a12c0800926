#include "runtime/program/scope.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <c10/core/InferenceMode.h>

#include "runtime/base/error.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"
#include "runtime/tensor/layout.h"

namespace tugline {

const std::string& Scope::resolved(const std::string& name) const {
  const auto synonym = synonyms_.find(name);
  return synonym == synonyms_.end() ? name : synonym->second;
}

at::Tensor Scope::find(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = tensors_.find(resolved(name));
  if (entry != tensors_.end()) return entry->second;
  return parent_ ? parent_->find(name) : at::Tensor();
}

std::vector<std::string> Scope::names() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> names;
  names.reserve(tensors_.size() + synonyms_.size());
  for (const auto& [name, tensor] : tensors_) names.push_back(name);
  for (const auto& [name, original] : synonyms_) names.push_back(name);
  return names;
}

void Scope::set(const std::string& name, const at::Tensor& value) {
  check_dense(value, name);
  const c10::InferenceMode ordinary_tensors(false);
  const at::NoGradGuard no_grad;
  const std::scoped_lock lock(mutex_);
  at::Tensor& held = tensors_[resolved(name)];
  const bool is_itself = held.defined() && held.device() == value.device() &&
                         held.dtype() == value.dtype() && held.is_set_to(value) &&
                         held.is_conj() == value.is_conj() && held.is_neg() == value.is_neg();
  if (is_itself) return;
  if (held.defined() && held.dtype() == value.dtype() && held.sizes() == value.sizes() &&
      held.is_non_overlapping_and_dense() && !held.is_alias_of(value)) {
    held.copy_(value);
  } else {
    held = copy_with_layout(value);
  }
}

void Scope::adopt(const std::string& name, at::Tensor tensor) {
  const std::scoped_lock lock(mutex_);
  tensors_[resolved(name)] = std::move(tensor);
}

void Scope::add_synonym(const pb::Synonym& synonym) {
  const std::scoped_lock lock(mutex_);
  if (!tensors_.contains(synonym.name())) synonyms_[synonym.name()] = synonym.same_as();
}

at::Tensor Scope::state_for(const pb::Variable& variable, c10::Device device) {
  const c10::InferenceMode ordinary_tensors(false);
  const at::NoGradGuard no_grad;
  const std::scoped_lock lock(mutex_);
  const c10::ScalarType dtype = parse_dtype(variable.dtype());
  const at::Tensor held = find(variable.name());
  at::Tensor tensor = held;
  if (held.defined()) {
    if (!variable.lazy() || held.numel() > 0) {
      check_fits(held, variable);
      tensor = with_captured_layout(held, variable, false);
    }
  } else if (variable.lazy()) {
    tensor = at::empty({0}, dtype);
  } else if (variable.kind() == pb::Variable::GRADIENT) {
    tensor = with_captured_layout(at::full(sizes_of(variable), -0.0, dtype), variable, false);
  } else {
    throw Error(pb::Failure::CONFIG, "the scope has no '", variable.name(), "'");
  }
  tensor = moved_to(device, tensor);
  if (!tensor.is_same(held)) adopt(variable.name(), tensor);
  return tensor;
}

RandomStream& Scope::random(uint64_t seed) {
  const std::scoped_lock lock(mutex_);
  return streams_.try_emplace(seed, seed, 0, 0).first->second;
}

}  // namespace tugline
