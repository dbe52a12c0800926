#include "runtime/ir/traits.h"

#include <fnmatch.h>

#include <bitset>
#include <sstream>
#include <unordered_map>

#include "runtime/base/text.h"

namespace tugline::ir {
namespace {

struct TraitRow {
  Trait trait;
  /// Shell patterns, separated by spaces. A pattern without a namespace is in "aten::".
  std::string names;
  /// Whether a name also stands for its overloads and its in-place form.
  bool covers_variants = false;
};

const std::vector<TraitRow>& trait_table() {
  constexpr bool kVariants = true;
  const std::string own_matmuls = cat(kMatmulOp, " ", kAddMatmulOp, " ", kMatmulReluOp);
  const std::string linear =
      "_to_copy _unsafe_view add alias cat clone copy detach expand mean neg permute select slice "
      "squeeze stack sub sum t transpose unsqueeze view ";
  // Never destroyed, because a compute thread may outlive the static objects of its process.
  static const auto* const table = new std::vector<TraitRow>{
      {kView, "_unsafe_view alias detach expand permute slice squeeze t transpose unsqueeze view",
       kVariants},
      {kReshape, "view _unsafe_view"},
      {kTranspose, "t transpose.int permute"},
      {kCopy, "_to_copy clone", kVariants},
      {kKeepsOrder,
       "_unsafe_view alias clone detach expand repeat view squeeze squeeze.dim squeeze.dims "
       "unsqueeze"},
      {kTakesSizes, "slice* split* arange* native_group_norm*"},
      {kElementwise,
       "_to_copy abs add addcdiv addcmul alias atan bernoulli bitwise_and bitwise_not bitwise_or "
       "bitwise_xor ceil celu clamp clamp_max clamp_min clone copy cos detach div elu empty_like "
       "eq erf exp expm1 exponential fill floor floor_divide full_like ge gelu gt hardshrink "
       "hardsigmoid hardswish hardtanh isinf isnan isneginf le leaky_relu lerp log log1p "
       "logical_and logical_not logical_or lt masked_fill maximum minimum mish mul nan_to_num "
       "native_dropout ne neg normal ones_like poisson pow _prelu_kernel rand_like randint_like "
       "randn_like random reciprocal relu remainder round rsqrt rsub sigmoid sign silu sin "
       "softplus softshrink sqrt sub tanh threshold uniform where xlogy zero zeros_like",
       kVariants},
      {kElementwiseBackward,
       "elu_backward gelu_backward hardshrink_backward hardsigmoid_backward hardswish_backward "
       "hardtanh_backward leaky_relu_backward mish_backward native_dropout_backward "
       "_prelu_kernel_backward sgn sigmoid_backward silu_backward softplus_backward "
       "softshrink_backward tanh_backward threshold_backward",
       kVariants},
      {kHasScalarTail, "celu elu gelu hardsigmoid hardswish mish pow sigmoid silu softplus",
       kVariants},
      {kSearch, "isin bucketize", kVariants},
      {kAlongOneDim, "_softmax _safe_softmax _log_softmax cumsum cumprod", kVariants},
      {kAlongLastTwoDims,
       "max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d "
       "upsample_nearest2d upsample_bilinear2d",
       kVariants},
      {kFactory, "new_empty new_full new_ones new_zeros empty full ones zeros rand randn randint",
       kVariants},
      {kReduction,
       "mean mean.dim sum sum.dim_IntList amax amin max max.dim min min.dim any any.dim any.dims "
       "all all.dim all.dims logsumexp argmax argmin _is_all_true _is_any_true"},
      {kElementwiseLoss, "mse_loss smooth_l1_loss huber_loss soft_margin_loss", kVariants},
      {kNllLoss, "nll_loss_forward nll_loss2d_forward", kVariants},
      {kAffine, linear + "rsub unbind", kVariants},
      {kLinear, linear + "index masked_fill where", kVariants},
      {kBilinear, "mul div mm bmm mv", kVariants},
      {kDiscardsValues, cat("isnan isinf all any zeros_like ones_like ", kGuardOp), kVariants},
      {kRoutesRows, "sort* argsort* nonzero* index.Tensor*"},
      {kMatmul, "mm bmm addmm baddbmm " + own_matmuls},
      {kOwnMatmul, own_matmuls},
      {kConvolution, "convolution*"},
      {kAttention, "*::*attention*"},
      {kEmbeddingBag, "_embedding_bag*"},
      {kCudnn, "convolution* _cudnn*"},
      {kGpuAttention,
       "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
       "_scaled_dot_product_cudnn_attention",
       kVariants},
      {kLookup, "embedding index_select index.Tensor"},
      {kAdvancedIndexing, "index *index_put*", kVariants},
      {kBatchNorm, cat("native_batch_norm cudnn_batch_norm ", kBatchNormOp)},
      {kUninitialised, "*::*empty*"},
      {kAddressesByOffset, "as_strided*"},
      {kNoHiddenEffects, cat("* ", kSizeOp)},
      {kPython, "tugline_python::*"},
      {kHostOnly, cat("tugline_python::* ", kLocalIdsOp)},
      // Our other ops read numbers on the host, or talk to other ranks.
      {kCapturable, cat("* ", own_matmuls, " ", kCudaElementwiseOp, " ", kDequantizeOp)},
      {kSyncsWithHost,
       "*ctc_loss* *_linalg_* *linalg_eig* *linalg_matrix_exp* *histc* *bincount* "
       "*masked_scatter* *_embedding_bag* *embedding_renorm* *masked_fill*.Tensor"},
      {kTensorCollective, cat(kAllReduceOp, " ", kAllGatherOp, " ", kJoinShardsOp, " ",
                              kShardedLogSoftmaxOp, "* ", kShardedNllLossOp)},
  };
  return *table;
}

std::bitset<kTraitCount> look_up_traits(const std::string& type) {
  const std::string base = cat(type.substr(0, type.rfind(':') + 1), base_name(type));
  std::bitset<kTraitCount> traits;
  for (const TraitRow& row : trait_table()) {
    std::istringstream names(row.names);
    for (std::string pattern; names >> pattern;) {
      if (pattern.find("::") == std::string::npos) pattern.insert(0, "aten::");
      if (fnmatch(pattern.c_str(), (row.covers_variants ? base : type).c_str(), 0) == 0)
        traits.set(row.trait);
    }
  }
  return traits;
}

}  // namespace

bool has_trait(const std::string& type, Trait trait) {
  thread_local std::unordered_map<std::string, std::bitset<kTraitCount>> known;
  auto entry = known.find(type);
  if (entry == known.end()) entry = known.emplace(type, look_up_traits(type)).first;
  return entry->second[trait];
}

int first_factor(const pb::Op& op) {
  return op.type() == "aten::mm" || op.type() == "aten::bmm" ? 0 : 1;
}

std::string_view base_name(std::string_view type) {
  type = type.substr(type.rfind(':') + 1);
  type = type.substr(0, type.find('.'));
  if (type.ends_with('_')) type.remove_suffix(1);
  return type;
}

}  // namespace tugline::ir
