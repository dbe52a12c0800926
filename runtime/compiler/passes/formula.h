#pragma once

#include <map>
#include <vector>

#include "runtime/ir/ops.h"
#include "runtime/kernels/cpu/kernels.h"

namespace tugline {

/// Translates elementwise ops into the steps of one `ir::kElementwiseOp`.
class ElementwiseFormula {
 public:
  /// Whether the op's arithmetic can be translated, whatever its tensors are.
  static bool supports(const pb::Op& op) { return ElementwiseFormula().write(op) >= 0; }

  /// Adds a supported op. An operand that no earlier op has produced becomes an input.
  void add(const pb::Op& op);

  /// Turns `op`, which has one result, into the fused call that returns those variables. A GPU
  /// rounds each 16-bit value. That costs a CPU more, which rounds only outputs and casts.
  void finish(const std::vector<int>& outputs, const Variables& variables, bool for_cuda,
              pb::Op& op) const;

 private:
  struct Node {
    enum Kind : uint8_t { kInput, kConstant, kStep } kind;
    int variable = 0;
    double constant = 0;
    cpu::Operation operation = {};
    int a = 0;
    int b = 0;
    bool is_cast = false;
  };

  int size() const { return static_cast<int>(nodes_.size()); }

  /// The number of each node. The inputs come first, then the constants, then the steps.
  std::vector<int64_t> numbering() const;

  /// These return the index of a node, or -1 for what they cannot translate.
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
