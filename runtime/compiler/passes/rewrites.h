#pragma once

#include <cstdint>
#include <set>

#include "messages/task.pb.h"
#include "runtime/ir/ops.h"

namespace tugline {

/// Drops the ops that nothing needs, and the `detach` calls, which mean nothing below autograd.
/// It keeps every bit.
void prune(pb::Program& program);

/// Has ops read what a transpose of a transpose, or a product with the 1 that a backward pass
/// starts from, is equal to. It keeps every bit, and leaves those ops to `prune`.
void bypass_identities(pb::Program& program);

/// Removes from a backward body, and returns, the ops that only lead to gradients of weights: no
/// other stage waits for those. Running them later keeps every bit. `changing` holds the
/// storages that other bodies may write in the meantime, and `read_later` what they read of it.
Ops take_weight_gradients(pb::Body& backward, const Variables& variables,
                          const std::set<int>& changing, const std::set<int>& read_later);

/// Has a stage's forward pass drop what it would save, and its backward pass compute that again. It
/// keeps every bit. Other passes use the storages `pinned`, and write those in `changing`.
void recompute(pb::Body& forward, pb::Body& backward, const Variables& variables,
               const std::set<int>& pinned, const std::set<int>& changing);

}  // namespace tugline
