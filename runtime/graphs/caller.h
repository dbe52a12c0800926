#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "messages/fleet.pb.h"
#include "runtime/program/scope.h"
#include "runtime/tensor/bundle.h"

namespace tugline {

/// The layout of each rank.
using Layouts = std::map<int, pb::ScopeLayout>;

/// A user's scopes, and what passes between them and the ranks that they serve. Between runs,
/// the root scope holds the current state. A name or tensor that does not fit is a CONFIG error.
class Caller {
 public:
  /// `micro_scopes` is empty, or has one for each micro-step.
  Caller(std::shared_ptr<Scope> root, std::vector<std::shared_ptr<Scope>> micro_scopes,
         int micro_steps, Layouts layouts);

  const Layouts& layouts() const { return layouts_; }
  int micro_steps() const { return micro_steps_; }

  /// Returns each rank's feeds, in order of micro-step. `feed` is empty or has an entry for each
  /// micro-step. An input that it lacks comes from the micro scope, and else from the root.
  std::map<int, BundlePtr> feeds(const std::vector<NamedTensors>& feed) const;

  /// Returns `wanted`, followed by the names that go into the micro scopes.
  std::vector<std::string> fetches(const std::vector<std::string>& wanted) const;
  /// Takes the values of `fetches(wanted)`, and returns copies of the wanted ones by micro-step.
  std::vector<std::vector<at::Tensor>> collect(const std::vector<std::string>& wanted,
                                               const TensorBundle& values) const;

  /// Returns the rank's state as the root scope's own tensors, without copies.
  NamedTensors state(int rank) const;
  /// Brings the root scope up to date with what a rank holds.
  void write_back(int rank, const pb::StateNames& names, const TensorBundle& values) const;

 private:
  at::Tensor input(const pb::ScopeLayout::Feed& wanted, const NamedTensors* feed, int step) const;

  std::shared_ptr<Scope> root_;
  std::vector<std::shared_ptr<Scope>> micro_scopes_;
  int micro_steps_;
  Layouts layouts_;
};

}  // namespace tugline
