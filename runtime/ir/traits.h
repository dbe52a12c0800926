#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/ir/ops.h"

/// The classes of ops that the compiler and the executor ask about, and the names of tugline's own
/// ops. traits.cpp has the one table. Stored files hold the ops that capture emits, so those must
/// keep their names.
namespace tugline::ir {

/// It runs one of its two blocks.
inline constexpr const char* kCondOp = "tugline::cond";
/// It gives values to variables, which may have had one before.
inline constexpr const char* kAssignOp = "tugline::assign";
inline constexpr const char* kGuardOp = "tugline::guard";
inline constexpr const char* kSizeOp = "tugline::size";
/// It sets a gradient to zero, whatever it held.
inline constexpr const char* kZeroGradientOp = "tugline::zero_gradient_";
inline constexpr const char* kMultiTensorZeroGradientOp = "tugline::zero_gradients_";
inline constexpr const char* kMultiTensorSgdOp = "tugline::sgd_together_";
inline constexpr const char* kMultiTensorAdamOp = "tugline::adam_together_";
/// A Python callback that takes the GPU's tensors, and not copies on the host.
inline constexpr const char* kCallOnGpuOp = "tugline_python::call_on_gpu";

inline constexpr const char* kAllReduceOp = "tugline::all_reduce";
inline constexpr const char* kAllGatherOp = "tugline::all_gather";
/// The ops of kernels/replica_ops.h.
inline constexpr const char* kReduceScatterOp = "tugline::reduce_scatter_";
inline constexpr const char* kGatherWeightOp = "tugline::gather_";
inline constexpr const char* kReleaseWeightOp = "tugline::release_";
inline constexpr const char* kCombineNormsOp = "tugline::combine_norms";
inline constexpr const char* kLocalIdsOp = "tugline::local_ids";
inline constexpr const char* kTakeShardOp = "tugline::take_shard";
inline constexpr const char* kJoinShardsOp = "tugline::join_shards";
inline constexpr const char* kPadShardOp = "tugline::pad_shard";
/// The backward op of each of these two has "_backward" after its name.
inline constexpr const char* kShardedLogSoftmaxOp = "tugline::sharded_log_softmax";
inline constexpr const char* kShardedNllLossOp = "tugline::sharded_nll_loss";

/// `left @ right + bias`.
inline constexpr const char* kMatmulOp = "tugline::matmul";
/// `sum += left @ right`, with the sum in place of the bias.
inline constexpr const char* kAddMatmulOp = "tugline::add_matmul_";
/// A matmul and a ReLU or its gradient. One more argument holds the ReLU's result for the gradient.
inline constexpr const char* kMatmulReluOp = "tugline::matmul_relu";
/// The arguments of those three ops.
struct MatmulArgument {
  enum : uint8_t { kAddend, kLeft, kRight, kTransposesLeft, kTransposesRight, kKernel };
};
/// A linear head and its cross-entropy, with their gradients. See kernels/head_loss.h.
inline constexpr const char* kHeadLossOp = "tugline::head_loss";
struct HeadLossArgument {
  enum : uint8_t { kHidden, kWeight, kTarget = 3, kCap = 6, kWeightSum = 13, kKernel = 15 };
};
inline constexpr const char* kRowIndicesOp = "tugline::row_indices";
inline constexpr const char* kPackedMatmulOp = "tugline::packed_matmul";
struct PackedMatmulArgument {
  enum : uint8_t {
    kRows,
    kPanels,
    kLayout,
    kBias,
    kActivation,
    kSizes,
    kAddend,
    kAddendIsFirst,
    kFactorPanels
  };
};
inline constexpr const char* kPackedGroupedMatmulOp = "tugline::packed_grouped_matmul";
inline constexpr const char* kPackedLookupOp = "tugline::packed_lookup";
/// See kernels/paged_attention.h and kernels/transformer.h.
inline constexpr const char* kPagedAttentionOp = "tugline::paged_attention";
inline constexpr const char* kRmsNormOp = "tugline::rms_norm";
inline constexpr const char* kRotaryOp = "tugline::rotary";
/// See kernels/encoded_matrix.h.
inline constexpr const char* kDequantizeOp = "tugline::dequantize";
struct DequantizeArgument {
  enum : uint8_t { kValues, kScales, kDepth, kGroupDepth, kDtype, kIndices };
};

inline constexpr const char* kAddAllRowsOp = "tugline::add_all_rows_";
inline constexpr const char* kAddToRowsOp = "tugline::add_to_rows_";
inline constexpr const char* kIm2colOp = "tugline::im2col";
inline constexpr const char* kCol2imOp = "tugline::col2im";
inline constexpr const char* kElementwiseOp = "tugline::elementwise";
inline constexpr const char* kCudaElementwiseOp = "tugline_gpu::elementwise";
inline constexpr const char* kMaxPoolOp = "tugline::max_pool";
/// The backward op of each of these has "_backward" after its name.
inline constexpr const char* kBatchNormOp = "tugline::batch_norm";
inline constexpr const char* kCrossEntropyOp = "tugline::cross_entropy";
inline constexpr const char* kMseOp = "tugline::mean_squared_error";
inline constexpr const char* kShortAttentionOp = "tugline::short_attention";

enum Trait : uint8_t {
  /// Its one result is a view of its first argument, with the same elements or a range of them.
  kView,
  /// A view whose second argument has the new sizes.
  kReshape,
  kTranspose,
  /// It copies or casts its first argument.
  kCopy,
  /// It changes neither the values nor their order, though it may repeat them.
  kKeepsOrder,
  /// Its arguments that are single integers are sizes or offsets.
  kTakesSizes,
  /// Each element of its result depends on the same element of its broadcast inputs.
  kElementwise,
  /// The same, for the ops that only a backward pass has.
  kElementwiseBackward,
  /// An elementwise op whose CPU kernel rounds the elements after the last whole vector otherwise.
  kHasScalarTail,
  /// It reads all of its second tensor for each element of its first.
  kSearch,
  /// It works along the dimension that its second argument names, as softmax does.
  kAlongOneDim,
  /// It works on the last two dimensions, as pooling does.
  kAlongLastTwoDims,
  /// It makes a tensor from sizes, and reads at most the dtype and device of another.
  kFactory,
  /// Its second and third arguments, if it has them, are `dim` and `keepdim`.
  kReduction,
  /// An elementwise loss whose third argument is an `at::Reduction`.
  kElementwiseLoss,
  /// The forward op of a negative log-likelihood loss.
  kNllLoss,
  /// It is affine in all of its tensors together, so it commutes with a weighted mean.
  kAffine,
  /// It is linear in all of its floating-point tensors together, so it commutes with a sum.
  kLinear,
  /// It is linear in each factor by itself.
  kBilinear,
  /// It returns flags or a constant, so the magnitudes of its input do not reach its result.
  kDiscardsValues,
  /// It sorts or selects rows by their values, as the router of a mixture of experts does.
  kRoutesRows,
  /// `first_factor` says which of its arguments it multiplies.
  kMatmul,
  /// It has the arguments of `MatmulArgument`.
  kOwnMatmul,
  // These four include the backward ops.
  kConvolution,
  kAttention,
  kEmbeddingBag,
  kCudnn,
  /// The forward op of one of a GPU's fused attention kernels.
  kGpuAttention,
  /// It reads only the rows or elements that it returns.
  kLookup,
  /// It indexes by the tensors in its second argument, which may be masks.
  kAdvancedIndexing,
  /// The forward op of a batch norm. In training its result ignores the running statistics.
  kBatchNorm,
  /// Its result is uninitialised memory.
  kUninitialised,
  /// It reaches memory by an absolute offset, and so may reach past its argument.
  kAddressesByOffset,
  /// Its `writes` and `random_ordinal` declare all its effects. `Graph::is_pure` builds on this.
  kNoHiddenEffects,
  /// It calls Python.
  kPython,
  /// It computes on the host, whichever device runs the program. `kCallOnGpuOp` is an exception.
  kHostOnly,
  /// It only launches kernels, so a CUDA graph can capture it unless it also has `kSyncsWithHost`.
  kCapturable,
  /// It reads sizes, errors or numbers back from the GPU, and torch has no tag that says so.
  kSyncsWithHost,
  /// All ranks of a tensor-parallel group must run it, equally often and in the same order. Their
  /// sizes may differ, so no pass may repeat or move it by a decision that depends on sizes.
  kTensorCollective,
  kTraitCount
};

bool has_trait(const std::string& type, Trait trait);
inline bool has_trait(const pb::Op& op, Trait trait) { return has_trait(op.type(), trait); }

inline bool is_random(const pb::Op& op) { return op.random_ordinal() != 0; }
/// An in-place op has a result only if it changes the shape.
inline bool reshapes_in_place(const pb::Op& op) {
  return !op.writes().empty() && !outputs_of(op).empty();
}

/// For a `kMatmul`, the index of the left factor. The right one follows, and an addend precedes it.
int first_factor(const pb::Op& op);

/// The name without its namespace, overload and in-place mark: "add" for "aten::add_.Tensor".
std::string_view base_name(std::string_view type);

}  // namespace tugline::ir
