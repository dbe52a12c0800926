#pragma once

#include "runtime/compiler/passes/draft.h"

/// The steps of `freeze`. Each expects settled drafts.
namespace tugline {

/// Runs now the ops that read only weights and constants, and makes weights of their results.
void fold_constants(Drafts& drafts);

/// Drops each op that repeats an earlier one, as the arithmetic on free sizes often does.
void merge_repeats(Drafts& drafts);

/// Makes one op of a GELU that is written out in arithmetic, in any order.
void recognise_gelu(Drafts& drafts);

/// Has a convolution's weights do the work of the batch norm that follows it.
void fold_batch_norm(Drafts& drafts);

/// Stores the float32 matrices that only products and lookups read as `packed_product` wants them.
void pack_matrices(Drafts& drafts);

/// Has a packed product apply the activation and the sum that follow it, while its result is still
/// in the cache.
void fuse_into_products(Drafts& drafts);

}  // namespace tugline
