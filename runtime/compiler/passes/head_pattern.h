#pragma once

#include <optional>
#include <set>
#include <vector>

#include "runtime/ir/graph.h"

namespace tugline {

/// A matrix as an op reads it, with its transposes taken off.
struct MatrixOperand {
  int variable = -1;
  bool is_transposed = false;
};

/// A linear head whose logits only a cross-entropy reads, and the gradients of both. Ops are named
/// by their indices, and -1 means none.
struct HeadPattern {
  /// An op between the head and the loss that selects or moves rows.
  struct RowStep {
    int op;
    /// The dimension of its result that has the classes.
    int class_dim;
  };

  int hidden = -1;
  /// It has a row for each class unless it is transposed.
  MatrixOperand weight;
  int bias = -1;
  std::vector<RowStep> row_steps;
  /// As in `head_loss`.
  double scale = 1;
  double cap = 0;
  int loss = -1;

  int loss_gradient = -1;
  int hidden_gradient = -1;
  int weight_gradient = -1;
  bool transposes_weight_gradient = false;
  int bias_gradient = -1;

  /// All ops from the head's matmul to its gradients. No other op reads what lies between them.
  std::set<int> ops;
};

/// Returns the pattern that ends in the negative log-likelihood op `loss`, if there is one.
std::optional<HeadPattern> match_head(const ir::Graph& graph, int loss);

}  // namespace tugline
