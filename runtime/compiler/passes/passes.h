#pragma once

#include "runtime/compiler/passes/module.h"
#include "runtime/kernels/matmul_kernel.h"

/// The passes of the table in pipeline.cpp. Each has a file of its own, decides by rule and never
/// by timing, and may leave dead ops behind.
namespace tugline {

template <void (*RunPass)(ir::MutableGraph&)>
void on_each_graph(Module& module) {
  for (ir::MutableGraph& graph : module.graphs()) RunPass(graph);
}

// These keep every bit.

/// Removes the ops that nothing needs, and the `detach` calls, which mean nothing below autograd.
void eliminate_dead_code(ir::MutableGraph& graph);

/// Bypasses a backward pass's double transposes, and its multiplications by the initial gradient 1.
void bypass_identities(ir::MutableGraph& graph);

/// Sums the gradients of the parameters that have `has_float32_gradient` in float32.
void widen_gradient_sums(ir::MutableGraph& graph);

/// Repeats autocast's cast of a weight before each use. No copy then lives from the forward to the
/// backward pass or crosses a cut, and `hoist_weight_casts` can keep one for a whole step.
void sink_weight_casts(ir::MutableGraph& graph);

/// Removes each pure op that repeats an earlier one, as arithmetic on dynamic dimensions often
/// does. It never merges across roles, which would undo activation checkpointing.
void eliminate_common_subexpressions(ir::MutableGraph& graph);

/// Evaluates the ops that read only weights and constants, and stores their results as weights.
void fold_constants(Module& module);

/// Turns the variables of erased weights into temporaries, so that no executor creates them again.
void forget_erased_weights(Module& module);

/// Names every variable, and lists for each in-place op the other variables that it changes.
void name_variables(ir::MutableGraph& graph);
void mark_aliases(ir::MutableGraph& graph);

// These may round differently.

/// Replaces a GELU that is written out as arithmetic, in any order, with `aten::gelu`.
void recognise_gelu(ir::MutableGraph& graph);

/// Folds an inference batch norm into the weights of the convolution before it.
void fold_batch_norm(Module& module);

/// Packs the matrices that only matmuls and lookups read into the matmul kernel's layout. They are
/// float32, or come from `ir::kDequantizeOp`, and keep their width.
void pack_weights(Module& module);

/// Fuses the reshapes, activation and residual sum around a packed matmul into it, and the two
/// matmuls of a gated linear unit into one.
void fuse_epilogues(ir::MutableGraph& graph);

/// Replaces an RMS norm, and the rotary embedding before a paged attention, with one op each.
void fuse_transformer_ops(Module& module);

/// Lowers a convolution to im2col and matmuls if it has many weights and few pixels, as deep layers
/// do in a small micro-batch.
void convolution_to_matmul(ir::MutableGraph& graph);

/// Makes each use of a shared weight accumulate into a partial sum. See `is_partial_sum`.
void split_gradient_sums(ir::MutableGraph& graph);

/// Accumulates a matmul directly into its weight's gradient. That saves a temporary of the weight's
/// size, and two passes over it.
void fuse_accumulation(ir::MutableGraph& graph);

/// Computes a linear head and its cross-entropy a chunk of rows at a time. In training, the loss
/// and what is computed from it move to the backward pass, so that no logit is computed twice.
void chunk_head_loss(Module& module);

/// Accumulates a bias's sum over rows directly, and the few rows that an embedding has looked up.
void fuse_row_accumulation(ir::MutableGraph& graph);

/// Turns float32 and 16-bit matmuls into `ir::kMatmulOp`, which reads transposed factors in place.
void fold_transposes(ir::MutableGraph& graph);

/// Runs 16-bit convolutions, batched matmuls, LSTMs and attention in float32, between casts, where
/// that is faster. The values that the backward pass needs stay 16 bits wide.
void widen_half_ops(ir::MutableGraph& graph);

/// Pads the factors of a large 16-bit matmul if its sizes keep it off a GPU's fast kernels, as an
/// odd vocabulary size does.
void pad_matmuls(ir::MutableGraph& graph);

/// Fuses a log-softmax with its negative log-likelihood, and likewise their gradients.
void fuse_cross_entropy(ir::MutableGraph& graph);

/// Uses our own kernels where they are faster: attention over short sequences, batch norm, max
/// pooling and the mean squared error.
void substitute_kernels(ir::MutableGraph& graph);

/// Fuses a ReLU, or its gradient, into the `ir::kMatmulOp` before it.
void fuse_relu(ir::MutableGraph& graph);

/// Fuses each run of elementwise ops into one op. A backward run recomputes the forward values that
/// it reads, so they are never stored. A run may also hold 16-bit tensors and casts.
void fuse_elementwise(ir::MutableGraph& graph);

// These lower a program on its rank.

/// The matmul kernel for this CPU. `TUGLINE_MATMUL` ("onednn" or "blas") overrides it.
MatmulKernel matmul_for_this_cpu();
/// Makes the float32 matmuls use that kernel, and the 16-bit ones that are already our op.
void choose_matmul(ir::MutableGraph& graph, MatmulKernel kernel);

/// Makes one op of the packed matmuls that read the same rows, as queries, keys and values do, so
/// that the threads meet once. It is for programs that do not run in lockstep.
void merge_matmuls(ir::MutableGraph& graph);

/// Has the executor call an op once for each row, if a row's bits would depend on the others.
void keep_rows_apart(ir::MutableGraph& graph);

/// Fits the programs to the rank's GPU: factory ops create their tensors there, and portable ops
/// replace those that only the CPU has. Variables that only the host reads get the device `HOST`.
void retarget(Module& module);

/// Merges each run of per-parameter optimiser ops into one call of a multi-tensor kernel.
void fuse_optimizer_ops(Module& module);

/// Sets `is_launch_bound` from the cost model, which decides whether CUDA graphs are captured.
void plan_cuda_graphs(Module& module);

/// For a program of one body that runs once: frees each value after its last use.
void plan_single_run_liveness(Module& module);

}  // namespace tugline
