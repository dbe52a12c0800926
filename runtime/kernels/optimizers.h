#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "messages/pipeline.pb.h"

/// torch.optim's SGD, Adam and AdamW for one parameter. They call the same kernels in the same
/// order, and so give the same bits. State that is still an empty tensor is created on first use.
///
/// The gradient of a 16-bit parameter may be float32. If its `state` has one entry more than the
/// schema, that is its float32 master weight: the step updates that, with float32 state, and rounds
/// it into the parameter. Elements of the parameter that something else has written count instead.
namespace tugline {

struct OptimizerSchema {
  std::string op_type;
  /// The columns of the float64 matrix `hyperparameters`, which has a row for each group.
  std::vector<std::string> hyperparameters;
  /// The entries of `state`, as torch.optim names them.
  std::vector<std::string> state;
};

const OptimizerSchema& schema_of(pb::Optimizer::Kind kind);

/// Gives `gradient` the parameter's layout and fills it with -0, the one value to which any first
/// gradient can be added without changing a bit.
void zero_gradient(const at::Tensor& gradient, const at::Tensor& parameter);

/// `fast` allows libtorch's fused kernels, as does the hyperparameter `fused`, and our own.
void sgd_step(const at::Tensor& parameter, const at::Tensor& gradient, at::TensorList state,
              const at::Tensor& hyperparameters, int64_t group, bool fast);
void adam_step(const at::Tensor& parameter, const at::Tensor& gradient, at::TensorList state,
               const at::Tensor& hyperparameters, int64_t group, bool fast);

/// The same for many parameters, by libtorch's multi-tensor kernels: a GPU takes longer to launch a
/// kernel than to run a small one. `state` lists each parameter's entries in turn.
void zero_gradients(at::TensorList gradients, at::TensorList parameters);
void sgd_step_foreach(at::TensorList parameters, at::TensorList gradients, at::TensorList state,
                      const at::Tensor& hyperparameters, int64_t group);
void adam_step_foreach(at::TensorList parameters, at::TensorList gradients, at::TensorList state,
                       const at::Tensor& hyperparameters, int64_t group);

}  // namespace tugline
