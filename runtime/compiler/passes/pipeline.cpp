#include "runtime/compiler/passes/pipeline.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>

#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/exec/executor.h"
#include "runtime/kernels/cpu/kernels.h"

namespace tugline {
namespace {

bool always(Module& /*module*/) { return true; }
bool fast(Module& module) { return module.options().fast; }
bool on_cpu(Module& module) { return module.options().device.is_cpu(); }
bool on_gpu(Module& module) { return !on_cpu(module); }
bool with_simd(Module& module) { return on_cpu(module) && cpu::are_fast(); }
bool one_task(Module& module) { return !module.options().spans_tasks; }
bool many_tasks(Module& module) { return !one_task(module); }
bool partial_sums(Module& module) { return module.options().partial_gradient_sums; }
bool batch_invariant(Module& module) { return module.options().batch_invariant; }
/// Our strided matmul, too, sums in an order that depends on the number of rows.
bool any_order(Module& module) { return !batch_invariant(module); }
bool frozen(Module& module) { return module.has_constant_weights(); }
/// These passes assume weights that change. Packing and epilogues take their place for the others.
bool trainable(Module& module) { return !frozen(module); }

bool for_cuda(Module& module) {
  return std::ranges::any_of(module.graphs(), &ir::Graph::is_for_cuda);
}

bool has_halves(Module& module) {
  return std::ranges::any_of(module.programs(), [](const pb::RankProgram& program) {
    return std::ranges::any_of(program.variables(), [](const auto& each) { return is_half(each); });
  });
}

bool forward_only(Module& module) {
  return std::ranges::none_of(module.graphs(), [](const ir::Graph& graph) {
    return std::ranges::count(graph.ops(), pb::BACKWARD, &pb::Op::role) > 0;
  });
}

bool can_fuse_elementwise(Module& module) { return with_simd(module) || for_cuda(module); }

template <auto... Conditions>
bool when(Module& module) {
  return (Conditions(module) && ...);
}

void choose_matmul_for_this_cpu(Module& module) {
  for (ir::MutableGraph& graph : module.graphs()) choose_matmul(graph, matmul_for_this_cpu());
}

constexpr PassPhase kCleanUp = PassPhase::kCleanUp, kPublish = PassPhase::kPublish,
                    kOptimize = PassPhase::kOptimize, kLower = PassPhase::kLower;

// clang-format off
constexpr Pass kPasses[] = {
  {"dead_code",             kCleanUp,  always,                              on_each_graph<eliminate_dead_code>},

  {"name_variables",        kPublish,  always,                              on_each_graph<name_variables>},
  {"mark_aliases",          kPublish,  always,                              on_each_graph<mark_aliases>},

  {"dead_code",             kOptimize, always,                              on_each_graph<eliminate_dead_code>},
  {"bypass_identities",     kOptimize, always,                              on_each_graph<bypass_identities>},
  {"widen_gradient_sums",   kOptimize, when<trainable, has_halves>,         on_each_graph<widen_gradient_sums>},
  {"sink_weight_casts",     kOptimize, when<trainable, has_halves>,         on_each_graph<sink_weight_casts>},
  // On a GPU it would move sizes and other scalars of the host to the device.
  {"fold_constants",        kOptimize, when<frozen, on_cpu>,                fold_constants},
  {"cse",                   kOptimize, one_task,                            on_each_graph<eliminate_common_subexpressions>},
  // A backward pass would still need the ops that it replaces.
  {"recognise_gelu",        kOptimize, when<fast, one_task, forward_only>,  on_each_graph<recognise_gelu>},
  {"fold_batch_norm",       kOptimize, when<fast, frozen>,                  fold_batch_norm},
  {"pack_weights",          kOptimize, when<fast, frozen, on_cpu>,          pack_weights},
  {"fuse_epilogues",        kOptimize, when<fast, frozen, on_cpu>,          on_each_graph<fuse_epilogues>},
  {"fuse_transformer_ops",  kOptimize, when<fast, frozen, on_cpu>,          fuse_transformer_ops},
  {"forget_erased_weights", kOptimize, frozen,                              forget_erased_weights},
  {"convolution_to_matmul", kOptimize, when<fast, trainable, on_cpu>,       on_each_graph<convolution_to_matmul>},
  {"split_gradient_sums",   kOptimize, when<fast, partial_sums>,            on_each_graph<split_gradient_sums>},
  {"fuse_accumulation",     kOptimize, when<fast, trainable>,               on_each_graph<fuse_accumulation>},
  {"chunk_head_loss",       kOptimize, when<fast, many_tasks>,              chunk_head_loss},
  {"fold_transposes",       kOptimize, when<fast, trainable, on_cpu>,       on_each_graph<fold_transposes>},
  {"widen_half_ops",        kOptimize, when<fast, trainable, with_simd, has_halves>, on_each_graph<widen_half_ops>},
  {"pad_matmuls",           kOptimize, when<fast, trainable, on_gpu>,       on_each_graph<pad_matmuls>},
  {"fuse_row_accumulation", kOptimize, when<fast, trainable, with_simd>,    on_each_graph<fuse_row_accumulation>},
  {"fuse_cross_entropy",    kOptimize, when<fast, trainable, with_simd>,    on_each_graph<fuse_cross_entropy>},
  {"substitute_kernels",    kOptimize, when<fast, trainable, with_simd>,    on_each_graph<substitute_kernels>},
  {"fuse_relu",             kOptimize, when<fast, trainable, with_simd>,    on_each_graph<fuse_relu>},
  {"fuse_elementwise",      kOptimize, when<fast, trainable, can_fuse_elementwise>, on_each_graph<fuse_elementwise>},

  {"choose_matmul",         kLower,    when<fast, on_cpu, any_order>,       choose_matmul_for_this_cpu},
  {"merge_matmuls",         kLower,    when<batch_invariant, on_cpu>,       on_each_graph<merge_matmuls>},
  {"keep_rows_apart",       kLower,    when<batch_invariant, on_cpu>,       on_each_graph<keep_rows_apart>},
  {"retarget",              kLower,    on_gpu,                              retarget},
  {"fuse_optimizer_ops",    kLower,    on_gpu,                              fuse_optimizer_ops},
  {"plan_cuda_graphs",      kLower,    on_gpu,                              plan_cuda_graphs},
  {"liveness",              kLower,    one_task,                            plan_single_run_liveness},
};
// clang-format on

}  // namespace

void run_passes(PassPhase phase, std::span<pb::RankProgram> programs, const PassOptions& options,
                State* constant_weights) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Module module(programs, options, constant_weights);
  run_passes(kPasses, phase, module);
}

void run_passes(PassPhase phase, pb::Program& program, const PassOptions& options) {
  pb::RankProgram whole;
  *whole.mutable_feeds() = program.feeds();
  auto swap = [&, ops = whole.add_bodies()->mutable_ops()] {
    program.mutable_ops()->Swap(ops);
    program.mutable_variables()->Swap(whole.mutable_variables());
    program.mutable_fetches()->Swap(whole.mutable_fetches());
  };
  swap();
  run_passes(phase, std::span(&whole, 1), options);
  swap();
}

std::unique_ptr<Executor> make_executor(pb::RankProgram program, State& state,
                                        const PassOptions& options, GraphCache* graphs) {
  run_passes(PassPhase::kLower, std::span(&program, 1), options);
  return std::make_unique<Executor>(std::move(program), state, graphs);
}

pb::RankProgram as_one_body(const pb::Program& program) {
  pb::RankProgram whole;
  *whole.mutable_variables() = program.variables();
  *whole.add_bodies()->mutable_ops() = program.ops();
  *whole.mutable_feeds() = program.feeds();
  *whole.mutable_fetches() = program.fetches();
  *whole.mutable_extensions() = program.extensions();
  return whole;
}

}  // namespace tugline
