#include "runtime/compiler/passes/freeze.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/compiler/passes/freezing_passes.h"
#include "runtime/kernels/packed_matmul.h"

namespace tugline {
namespace {

void register_frozen_kernels() {
  // Never destroyed, for the reason in `register_kernels`.
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto* ops =
        new torch::Library(torch::Library::FRAGMENT, "tugline", std::nullopt, __FILE__, __LINE__);
    ops->def(
        "packed_product(Tensor rows, Tensor panels, int columns, Tensor? bias, int activation, "
        "int[]? sizes, Tensor? addend, bool addend_is_first) -> Tensor",
        &packed_product);
    ops->def("packed_lookup(Tensor panels, int columns, Tensor indices) -> Tensor", &packed_lookup);
    return ops;
  }();
}

}  // namespace

void freeze(std::vector<pb::RankProgram>& programs, State& state) {
  register_frozen_kernels();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Drafts drafts(programs, state);
  for (const auto pass : {fold_constants, merge_repeats, recognise_gelu, fold_batch_norm,
                          pack_matrices, fuse_into_products}) {
    pass(drafts);
    drafts.settle();
  }
  for (pb::RankProgram& program : programs) {
    choose_matmul(program, matmul_for_this_cpu());
    // An executor would put them back into the state.
    for (pb::Variable& variable : *program.mutable_variables()) {
      if (is_persistent(variable) && !state.contains(variable.name()) && !variable.lazy()) {
        variable.set_kind(pb::Variable::TEMPORARY);
      }
    }
  }
}

}  // namespace tugline
