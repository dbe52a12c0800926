#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "messages/program.pb.h"
#include "runtime/program/scope.h"

namespace tugline {

/// A program as users hold it: ops over named variables, and the state that it starts from.
/// It never changes, and copies share their contents.
class Program {
 public:
  Program(pb::Program description, NamedTensors initial_state);

  const pb::Program& description() const { return *description_; }
  const NamedTensors& initial_state() const { return *initial_state_; }
  std::vector<std::string> names_of(const std::vector<int>& variables) const;

  /// A copy with only those ops, and only the feeds and the state that they name.
  Program select(const std::vector<int>& ops) const;

  /// Returns a scope with a copy of the initial state.
  std::shared_ptr<Scope> new_scope() const;
  /// Copies into `scope` the initial state that it lacks.
  void initialise(Scope& scope) const;

  /// Runs the ops in order on the calling thread, with exact numerics. It changes the state in
  /// `scope`, and never a tensor of `feed`. An input that `feed` lacks is looked up in the scope.
  ///
  /// The state that it uses moves to `device` and stays there, and the results are there too.
  ///
  /// Throws a CONFIG error, before any op runs, for a name or a tensor that does not fit. After an
  /// OP error, what forward and backward ops wrote to buffers is undone.
  std::vector<at::Tensor> run(Scope& scope, const NamedTensors& feed,
                              const std::vector<std::string>& fetch,
                              c10::Device device = c10::kCPU) const;

 private:
  int index_of(const std::string& name, const char* use) const;

  std::shared_ptr<const pb::Program> description_;
  std::shared_ptr<const NamedTensors> initial_state_;
};

/// What `split_program` returns, with an entry for each part.
struct SplitProgram {
  std::vector<Program> parts;
  /// The variables that the part reads before it writes them, in the order of first use.
  std::vector<std::vector<std::string>> inputs;
  /// The variables that later parts read. For the last part, all that it writes.
  std::vector<std::vector<std::string>> outputs;
};

/// Cuts before each of `op_indices`; a negative one counts from the end.
SplitProgram split_program(const Program& program, std::vector<int64_t> op_indices);

}  // namespace tugline
