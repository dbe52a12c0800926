#pragma once

#include "messages/task.pb.h"
#include "runtime/ir/ops.h"
#include "runtime/kernels/matmul_kernel.h"

/// The rewrites of "fast" numerics. Each keeps a program's result within rounding, and goes by
/// rule, never by timing. They may leave ops that nothing needs, which `prune` drops.
namespace tugline {

struct FastOptions {
  bool on_gpus = false;
  /// Whether stages may sum a shared weight's gradients apart, and add them up once a step.
  bool sums_apart = false;
  /// Whether it was captured for CUDA, whose library has a kernel for fused ops.
  bool for_cuda = false;
};

/// All of the passes below that suit the device, but `choose_matmul`, on a pruned program.
void make_fast(pb::Program& program, FastOptions options);

/// Makes matrix products of the convolutions that have many weights and few pixels, as deep layers
/// do in a small micro-batch.
void convolve_by_product(pb::Program& program);

/// Has each use of a shared weight add to a partial sum by itself. See `is_partial_sum`.
void split_gradient_sums(pb::Program& program);

/// Adds a matrix product straight into the gradient that it belongs to, which spares a temporary
/// of the weight's size and two passes over it.
void fuse_accumulation(pb::Program& program);

/// The same for the sum over a bias's rows, and for the few rows that an embedding was asked for.
void accumulate_rows(pb::Program& program);

/// Makes `tugline::product` of the float32 products, and has them read transposed factors in place.
void fold_transposes(pb::Program& program);

/// Has such a product apply the ReLU that follows it, or the gradient of one.
void fuse_rectifiers(pb::Program& program);

/// Makes one op of a log-softmax and its negative log-likelihood, and one of their gradients.
void fuse_cross_entropy(pb::Program& program);

/// Makes one op of a run of elementwise ops. Where a backward run reads the steps of a forward one,
/// it computes them again, so that they are never stored.
void fuse_elementwise(pb::Program& program);
/// The same for CUDA, where a run may also hold 16-bit tensors and casts.
void fuse_elementwise_for_cuda(pb::Program& program);

/// Has a large 16-bit matmul pad its factors if its sizes keep it off a GPU's fast kernels, as an
/// odd vocabulary does.
void pad_matmuls(pb::Program& program);

/// Gives ops to our own kernels where those are the faster: attention over short sequences, batch
/// norms, max pools and the mean squared error.
void substitute_kernels(pb::Program& program);

/// The kernel for this CPU. `TUGLINE_MATMUL` ("onednn" or "blas") overrides it.
MatmulKernel matmul_for_this_cpu();

/// Has a rank's float32 products use that kernel.
void choose_matmul(pb::RankProgram& program, MatmulKernel kernel);

}  // namespace tugline
