#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/ir/graph.h"

namespace tugline {

inline bool is_embedding(const pb::Op& op) { return op.type() == "aten::embedding"; }

/// The argument that holds an embedding's table or a matmul's right factor, or -1 for other ops.
int matrix_argument(const pb::Op& op);

/// The embeddings and matmuls that read a weight, directly or through transposes.
struct MatrixReaders {
  struct Reader {
    size_t graph;
    int op;
  };
  std::vector<Reader> readers;
  /// The weight is [..., depth, columns], and not [..., columns, depth] as a linear layer's is.
  bool is_transposed = false;
};

/// Finds, by name, the weights that nothing else reads, and that all readers take the same way.
std::map<std::string, MatrixReaders> find_matrix_readers(
    const std::vector<const ir::Graph*>& graphs);

}  // namespace tugline
