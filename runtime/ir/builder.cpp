#include "runtime/ir/builder.h"

#include <algorithm>

namespace tugline::ir {

Builder& Builder::into(Ops& ops, const pb::Op& origin) {
  into(ops, origin.role());
  origin_.set_position(origin.position());
  origin_.set_module(origin.module());
  origin_.set_source(origin.source());
  return *this;
}

Builder& Builder::into(Ops& ops, pb::Role role) {
  ops_ = &ops;
  origin_.Clear();
  origin_.set_role(role);
  return *this;
}

Var Builder::add(pb::Variable description) {
  description.set_storage(variables_->size());
  variables_->Add(std::move(description));
  return variables_->size() - 1;
}

Var Builder::temporary(const std::string& dtype, const std::vector<int64_t>& sizes) {
  pb::Variable description;
  description.set_dtype(dtype);
  description.mutable_sizes()->Assign(sizes.begin(), sizes.end());
  return add(std::move(description));
}

Var Builder::temporary_like(const pb::Variable& original) {
  const Var added = temporary(original.dtype(), {original.sizes().begin(), original.sizes().end()});
  variable(added).set_device(original.device());
  return added;
}

Var Builder::view_of(Var base, const std::vector<int64_t>& sizes) {
  const Var view = temporary(variable(base).dtype(), sizes);
  variable(view).set_storage(variable(base).storage());
  variable(view).set_device(variable(base).device());
  return view;
}

Var Builder::named(const std::string& name, pb::Variable::Kind kind, const pb::Variable& like) {
  for (; indexed_ < variables_->size(); ++indexed_) indices_[variable(indexed_).name()] = indexed_;
  if (const auto known = indices_.find(name); known != indices_.end()) return known->second;
  const Var index = temporary_like(like);
  pb::Variable& added = variable(index);
  added.set_name(name);
  added.set_kind(kind);
  added.set_lazy(like.lazy());
  added.set_sparse(like.sparse());
  return index;
}

Var Builder::make_contiguous(Var variable) {
  pb::Variable& tensor = this->variable(variable);
  tensor.clear_strides();
  tensor.mutable_strides()->Resize(tensor.sizes_size(), 1);
  for (int dim = tensor.sizes_size() - 1; dim > 0; --dim)
    tensor.set_strides(dim - 1, tensor.strides(dim) * std::max<int64_t>(tensor.sizes(dim), 1));
  return variable;
}

pb::Op& Builder::call(const std::string& type, Arguments arguments,
                      std::initializer_list<Var> results, std::initializer_list<Var> writes) {
  pb::Op& op = *ops_->Add() = origin_;
  replace(op, type, arguments);
  for (const Var result : results)
    *op.add_results() = result.index < 0 ? pb::Value() : variable_value(result.index);
  for (const Var written : writes) op.add_writes(written.index);
  return op;
}

pb::Op& Builder::call_in_place(const std::string& type, Arguments arguments) {
  return call(type, arguments, {}, {*arguments.begin()});
}

Var Builder::compute(const std::string& type, Arguments arguments, Var result) {
  call(type, arguments, {result});
  return result;
}

void Builder::replace(pb::Op& op, const std::string& type, Arguments arguments) {
  op.set_type(type);
  op.mutable_arguments()->Assign(arguments.begin(), arguments.end());
}

void Builder::replace_in_place(pb::Op& op, const std::string& type, Arguments arguments) {
  replace(op, type, arguments);
  op.clear_results();
  op.clear_writes();
  op.add_writes(op.arguments(0).variable());
}

}  // namespace tugline::ir
