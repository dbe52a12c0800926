#include <algorithm>
#include <set>

#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/formula.h"
#include "runtime/compiler/passes/layouts.h"
#include "runtime/compiler/passes/passes.h"

namespace tugline {
namespace {

// With this many ops, the kernel's blocks fit in the first-level cache, or nearly.
constexpr size_t kMostFusedOps = 24;
// With this many ops, the values fit in a GPU thread's registers.
constexpr size_t kMostFusedOpsForCuda = 48;

/// Neighbouring ops of one module, on tensors of one size.
struct ElementwiseRun {
  int begin;
  int end;
  /// The indices of those ops, and of the forward ops that it recomputes.
  std::set<int> ops = {};
};

class ElementwiseFuser {
 public:
  explicit ElementwiseFuser(ir::MutableGraph& graph)
      : graph_(graph),
        for_cuda_(graph.is_for_cuda()),
        most_ops_(for_cuda_ ? kMostFusedOpsForCuda : kMostFusedOps) {}

  void run() && {
    std::vector<ElementwiseRun> runs = find_runs();
    for (ElementwiseRun& each : runs) add_recomputation(each, runs);
    std::erase_if(runs, [&](const ElementwiseRun& each) { return !is_worthwhile(each); });

    // The uses of each variable that are inside the run that produces it.
    std::vector<int> inner_uses(graph_.variables().size());
    for (const ElementwiseRun& each : runs) {
      for (int i = each.begin; i < each.end; ++i) {
        for (const int input : inputs_of(op(i))) inner_uses[input] += produces(each, input) ? 1 : 0;
      }
    }
    // Backward runs read the forward ops, so all are translated before any op is replaced.
    std::vector<pb::Op> fused;
    fused.reserve(runs.size());
    for (const ElementwiseRun& each : runs) fused.push_back(fuse(each, inner_uses));
    for (size_t i = 0; i < runs.size(); ++i) {
      const int first_erased = runs[i].begin + (outputs_of(fused[i]).empty() ? 0 : 1);
      for (int index = first_erased; index < runs[i].end; ++index) graph_.erase(index);
      graph_.op(runs[i].begin) = std::move(fused[i]);
    }
  }

 private:
  const pb::Op& op(int index) const { return graph_.op(index); }
  const pb::Variable& result_at(int index) const { return graph_[op(index).results(0)]; }

  bool produces(const ElementwiseRun& run, int variable) const {
    return run.ops.contains(graph_.producer(variable));
  }

  bool is_usable(ir::Var value) const {
    return is_float_or_half(graph_, value) && is_row_major(graph_[value]);
  }

  bool is_fusible(int index) const {
    if (!ElementwiseFormula::supports(op(index))) return false;
    if (!for_cuda_ && op(index).type() == "aten::_to_copy" && !is_cast(graph_, op(index)))
      return false;
    // It will run once a step.
    if (is_weight_cast(graph_, op(index))) return false;
    return std::ranges::all_of(variables_of(op(index)), [&](int value) {
      return is_usable(value) && !graph_[value].sizes().empty() &&
             have_equal_sizes(graph_[value], result_at(index));
    });
  }

  std::vector<ElementwiseRun> find_runs() const {
    std::vector<ElementwiseRun> runs;
    for (int i = 0; i < graph_.size(); ++i) {
      if (!is_fusible(i)) continue;
      const bool continues =
          !runs.empty() && runs.back().end == i && runs.back().ops.size() < most_ops_ &&
          op(i).role() == op(i - 1).role() && op(i).module() == op(i - 1).module() &&
          have_equal_sizes(result_at(i), result_at(i - 1));
      if (!continues) runs.push_back({i, i});
      runs.back().ops.insert(runs.back().end++);
    }
    return runs;
  }

  std::set<int> inputs_of_run(const ElementwiseRun& run) const {
    std::set<int> inputs;
    for (const int index : run.ops) {
      for (const int input : inputs_of(op(index))) {
        if (!produces(run, input)) inputs.insert(input);
      }
    }
    return inputs;
  }

  int64_t bytes_read(const ElementwiseRun& run) const {
    int64_t bytes = 0;
    for (const int input : inputs_of_run(run)) bytes += byte_count(graph_[input]);
    return bytes;
  }

  /// A backward run recomputes the forward ops whose results it reads, if it needs no new input for
  /// that. On a GPU it may also start from the forward run's inputs, if they are fewer bytes.
  void add_recomputation(ElementwiseRun& run, const std::vector<ElementwiseRun>& runs) const {
    if (op(run.begin).role() != pb::BACKWARD) return;
    const std::set<int> inputs = inputs_of_run(run);
    ElementwiseRun best = with_recomputation(run, inputs);
    for (const ElementwiseRun& forward : runs) {
      auto is_its_result = [&](int input) { return produces(forward, input); };
      if (!for_cuda_ || op(forward.begin).role() != pb::FORWARD) break;
      if (std::ranges::none_of(inputs, is_its_result)) continue;
      std::set<int> starts = inputs_of_run(forward);
      starts.insert(inputs.begin(), inputs.end());
      ElementwiseRun other = with_recomputation(run, starts);
      if (bytes_read(other) < bytes_read(best)) best = std::move(other);
    }
    run = std::move(best);
  }

  ElementwiseRun with_recomputation(ElementwiseRun run, const std::set<int>& starts) const {
    for (const int input : inputs_of_run(run)) {
      std::set<int> ops = run.ops;
      if (can_recompute(input, starts, ops)) run.ops = std::move(ops);
    }
    return run;
  }

  bool can_recompute(int variable, const std::set<int>& inputs, std::set<int>& ops) const {
    const int index = graph_.producer(variable);
    if (index < 0 || op(index).role() != pb::FORWARD || !graph_.is_unchanged(variable) ||
        !is_fusible(index) || ops.size() >= most_ops_) {
      return false;
    }
    if (!ops.insert(index).second) return true;
    return std::ranges::all_of(inputs_of(op(index)), [&](int input) {
      if (!inputs.contains(input)) return can_recompute(input, inputs, ops);
      return graph_.is_unchanged_from(index, input);
    });
  }

  /// A single op gains only where libtorch's kernel is slow.
  bool is_worthwhile(const ElementwiseRun& run) const {
    const std::string& type = op(run.begin).type();
    return run.ops.size() > 1 ||
           (!for_cuda_ && (type.starts_with("aten::gelu") || type == "aten::tanh"));
  }

  pb::Op fuse(const ElementwiseRun& run, const std::vector<int>& inner_uses) const {
    ElementwiseFormula formula;
    std::vector<int> outputs;
    // The fused op takes the position that runs last, where all its operands exist.
    pb::Op fused = op(run.begin);
    for (const int index : run.ops) {
      formula.add(op(index));
      if (index < run.begin) continue;
      const int position = op(index).position();
      if ((position > fused.position()) == (fused.role() == pb::FORWARD))
        fused.set_position(position);
      const int result = op(index).results(0).variable();
      if (graph_.use_count(result) > inner_uses[result]) outputs.push_back(result);
    }
    formula.finish(outputs, graph_.variables(), for_cuda_, fused);
    return fused;
  }

  ir::MutableGraph& graph_;
  bool for_cuda_;
  size_t most_ops_;
};

}  // namespace

void fuse_elementwise(ir::MutableGraph& graph) { ElementwiseFuser(graph).run(); }

}  // namespace tugline
