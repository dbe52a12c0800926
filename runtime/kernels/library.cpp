#include "runtime/kernels/library.h"

#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include "runtime/kernels/collectives.h"
#include "runtime/kernels/fast_library.h"
#include "runtime/kernels/guard.h"
#include "runtime/kernels/halves.h"
#include "runtime/kernels/optimizers.h"
#include "runtime/kernels/paged_attention.h"
#include "runtime/kernels/portable.h"
#include "runtime/kernels/replica_ops.h"
#include "runtime/kernels/sharded_losses.h"
#include "runtime/kernels/shards.h"
#include "runtime/kernels/transformer.h"

namespace tugline {

void register_kernels() {
  // Never destroyed: a compute thread may outlive the static objects of an exiting process.
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto* ops =
        new torch::Library(torch::Library::DEF, "tugline", std::nullopt, __FILE__, __LINE__);
    ops->def("assign(Tensor[] values) -> Tensor[]",
             [](at::TensorList values) { return values.vec(); });
    ops->def("guard(Tensor value, Tensor expected, str complaint) -> ()", &guard);
    ops->def("size(Tensor tensor, int dim) -> Tensor", [](const at::Tensor& tensor, int64_t dim) {
      return at::scalar_tensor(tensor.size(dim), at::kLong);
    });
    ops->def("all_reduce(Tensor share) -> Tensor", &all_reduce);
    ops->def("all_gather(Tensor share, int dim, int[] sizes) -> Tensor", &all_gather);
    ops->def("broadcast_(Tensor(a!)[] tensors) -> ()", &broadcast_from_first);
    ops->def("reduce_scatter_(Tensor(a!) sum, Tensor gradient, str name) -> ()", &reduce_scatter);
    ops->def("gather_(Tensor(a!) whole, Tensor shard, str name) -> ()", &gather_weight);
    ops->def("release_(Tensor(a!) whole) -> ()", &release_weight);
    ops->def("combine_norms(Tensor[] norms, str axis) -> Tensor[]", &combine_norms);
    ops->def("local_ids(Tensor ids, int begin, int end, int count) -> (Tensor, Tensor)",
             &local_ids);
    ops->def("take_shard(Tensor whole, int dim, int period, int[] bounds) -> Tensor", &take_shard);
    ops->def("pad_shard(Tensor shard, int dim, int period, int[] bounds, int[] order) -> Tensor",
             &pad_shard);
    ops->def("join_shards(Tensor shard, int dim, int period, int[] bounds, int[] order) -> Tensor",
             &join_shards);
    // It is not composite, so that a capture records it as one op.
    ops->def(
        "paged_attention(Tensor query, Tensor key, Tensor value, int layer, float scale, "
        "int window, float softcap, Tensor? sinks) -> Tensor",
        torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &paged_attention));
    ops->def("rms_norm(Tensor x, Tensor? weight, float epsilon) -> Tensor", &rms_normalize);
    ops->def("rotary(Tensor x, Tensor cos, Tensor sin) -> Tensor", &rotary);
    define_sharded_losses(*ops);
    define_fast_kernels(*ops);
    ops->def("cast_(Tensor(a!) copy, Tensor weight) -> ()", &cast_into);
    ops->def("zero_gradient_(Tensor(a!) gradient, Tensor parameter) -> ()", &zero_gradient);
    ops->def(
        "sgd_(Tensor(a!) parameter, Tensor gradient, Tensor(b!)[] state, Tensor hyperparameters, "
        "int group, bool fast) -> ()",
        &sgd_step);
    ops->def(
        "adam_(Tensor(a!) parameter, Tensor gradient, Tensor(b!)[] state, Tensor hyperparameters, "
        "int group, bool fast) -> ()",
        &adam_step);
    ops->def("zero_gradients_(Tensor(a!)[] gradients, Tensor[] parameters) -> ()", &zero_gradients);
    ops->def(
        "sgd_together_(Tensor(a!)[] parameters, Tensor[] gradients, Tensor(b!)[] state, "
        "Tensor hyperparameters, int group) -> ()",
        &sgd_step_foreach);
    ops->def(
        "adam_together_(Tensor(a!)[] parameters, Tensor[] gradients, Tensor(b!)[] state, "
        "Tensor hyperparameters, int group) -> ()",
        &adam_step_foreach);
    define_portable_ops(*ops);
    return ops;
  }();
}

}  // namespace tugline
