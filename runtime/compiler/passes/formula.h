#pragma once

#include <map>
#include <vector>

#include "runtime/ir/ops.h"
#include "runtime/kernels/cpu/kernels.h"

namespace tugline {

/// Writes elementwise ops as the steps of one `tugline::elementwise`.
class ElementwiseFormula {
 public:
  /// Whether it knows the op's arithmetic, whatever the tensors are.
  static bool knows(const pb::Op& op) { return ElementwiseFormula().write(op) >= 0; }

  /// An op that it knows. What that reads and no earlier op made becomes an input.
  void add(const pb::Op& op) { values_[op.results(0).variable()] = write(op); }

  /// Makes `op` the call that returns those variables.
  void finish(const std::vector<int>& outputs, pb::Op& op) const;
  /// The same for a GPU, whose call also has the dtype of each value.
  void finish_for_cuda(const std::vector<int>& outputs, const Variables& variables,
                       pb::Op& op) const;

 private:
  struct Node {
    enum Kind : uint8_t { kInput, kConstant, kStep } kind;
    int variable = 0;
    double constant = 0;
    cpu::Operation operation = {};
    int a = 0;
    int b = 0;
  };

  int size() const { return static_cast<int>(nodes_.size()); }

  /// By node: the inputs come first, then the constants, then the steps.
  std::vector<int64_t> numbering() const;

  /// These return the index of a node, or -1 for what they cannot write.
  int write(const pb::Op& op);
  int write_gradient(const pb::Op& op, const std::string& name);
  int operand(const pb::Value& value);
  int constant(double number);
  int step(cpu::Operation operation, int a, int b);

  std::vector<Node> nodes_;
  /// The node of each variable.
  std::map<int, int> values_;
};

}  // namespace tugline
