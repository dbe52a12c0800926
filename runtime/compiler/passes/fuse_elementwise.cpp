#include <algorithm>
#include <set>

#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/compiler/passes/formula.h"
#include "runtime/ir/sources.h"

namespace tugline {
namespace {

// The steps' blocks then fit in the first-level cache, or nearly.
constexpr size_t kMostFusedOps = 24;
// Their values then fit in a GPU thread's registers.
constexpr size_t kMostFusedOpsForCuda = 48;

/// Neighbouring ops of one module, on tensors of one size.
struct ElementwiseRun {
  int begin;
  int end;
  /// The indices of those ops, and of the earlier ones that it repeats.
  std::set<int> ops = {};
};

class ElementwiseFuser {
 public:
  ElementwiseFuser(pb::Program& program, bool for_cuda)
      : program_(program),
        sources_(program),
        for_cuda_(for_cuda),
        most_ops_(for_cuda ? kMostFusedOpsForCuda : kMostFusedOps) {}

  void run() && {
    std::vector<ElementwiseRun> runs = find_runs();
    for (ElementwiseRun& each : runs) add_repeats(each, runs);
    std::erase_if(runs, [&](const ElementwiseRun& each) { return !is_worthwhile(each); });

    std::vector<int> uses = count_uses(program_);
    for (const ElementwiseRun& each : runs) {
      for (int i = each.begin; i < each.end; ++i) {
        for (const int input : inputs_of(op(i))) uses[input] -= makes(each, input) ? 1 : 0;
      }
    }
    // Backward runs read the forward ops, so all are written before any op is replaced.
    std::vector<pb::Op> fused;
    fused.reserve(runs.size());
    for (const ElementwiseRun& each : runs) fused.push_back(fuse(each, uses));
    std::vector<bool> doomed(program_.ops_size());
    for (size_t i = 0; i < runs.size(); ++i) {
      std::fill(doomed.begin() + runs[i].begin, doomed.begin() + runs[i].end, true);
      doomed[runs[i].begin] = outputs_of(fused[i]).empty();
      *program_.mutable_ops(runs[i].begin) = std::move(fused[i]);
    }
    erase_ops(*program_.mutable_ops(), doomed);
  }

 private:
  const pb::Op& op(int index) const { return program_.ops(index); }
  const auto& sizes_at(int index) const { return sources_[op(index).results(0)].sizes(); }

  bool makes(const ElementwiseRun& run, int variable) const {
    return run.ops.contains(sources_.maker(variable_value(variable)));
  }

  bool is_usable(const pb::Value& value) const {
    const pb::Variable& variable = sources_[value];
    if (!for_cuda_ || !variable.dtype().ends_with("float16")) return sources_.is_plain(value);
    return !variable.sparse() && element_count(variable) > 0 && is_contiguous(variable);
  }

  bool is_fusible(int index) const {
    if (!ElementwiseFormula::knows(op(index))) return false;
    if (!for_cuda_ && op(index).type() == "aten::_to_copy") return false;
    return std::ranges::all_of(variables_of(op(index)), [&](int variable) {
      const pb::Value value = variable_value(variable);
      return is_usable(value) && !sources_[value].sizes().empty() &&
             std::ranges::equal(sources_[value].sizes(), sizes_at(index));
    });
  }

  std::vector<ElementwiseRun> find_runs() const {
    std::vector<ElementwiseRun> runs;
    for (int i = 0; i < program_.ops_size(); ++i) {
      if (!is_fusible(i)) continue;
      const bool goes_on = !runs.empty() && runs.back().end == i &&
                           runs.back().ops.size() < most_ops_ && op(i).role() == op(i - 1).role() &&
                           op(i).module() == op(i - 1).module() &&
                           std::ranges::equal(sizes_at(i), sizes_at(i - 1));
      if (!goes_on) runs.push_back({i, i});
      runs.back().ops.insert(runs.back().end++);
    }
    return runs;
  }

  std::set<int> inputs_of_run(const ElementwiseRun& run) const {
    std::set<int> inputs;
    for (const int index : run.ops) {
      for (const int input : inputs_of(op(index))) {
        if (!makes(run, input)) inputs.insert(input);
      }
    }
    return inputs;
  }

  int64_t bytes_read(const ElementwiseRun& run) const {
    int64_t bytes = 0;
    for (const int input : inputs_of_run(run)) bytes += byte_count(program_.variables(input));
    return bytes;
  }

  /// A backward run repeats the forward ops whose results it reads, if it needs no new input for
  /// that. On a GPU it may also start from the forward run's inputs, if they are fewer bytes.
  void add_repeats(ElementwiseRun& run, const std::vector<ElementwiseRun>& runs) const {
    if (op(run.begin).role() != pb::BACKWARD) return;
    const std::set<int> inputs = inputs_of_run(run);
    ElementwiseRun best = with_repeats(run, inputs);
    for (const ElementwiseRun& forward : runs) {
      auto is_its = [&](int input) { return makes(forward, input); };
      if (!for_cuda_ || op(forward.begin).role() != pb::FORWARD) break;
      if (std::ranges::none_of(inputs, is_its)) continue;
      std::set<int> starts = inputs_of_run(forward);
      starts.insert(inputs.begin(), inputs.end());
      ElementwiseRun other = with_repeats(run, starts);
      if (bytes_read(other) < bytes_read(best)) best = std::move(other);
    }
    run = std::move(best);
  }

  ElementwiseRun with_repeats(ElementwiseRun run, const std::set<int>& starts) const {
    for (const int input : inputs_of_run(run)) {
      std::set<int> repeats = run.ops;
      if (can_repeat(input, starts, repeats)) run.ops = std::move(repeats);
    }
    return run;
  }

  bool can_repeat(int variable, const std::set<int>& inputs, std::set<int>& ops) const {
    const pb::Value value = variable_value(variable);
    const int index = sources_.maker(value);
    if (index < 0 || op(index).role() != pb::FORWARD || !sources_.is_steady(value) ||
        !is_fusible(index) || ops.size() >= most_ops_) {
      return false;
    }
    if (!ops.insert(index).second) return true;
    return std::ranges::all_of(inputs_of(op(index)), [&](int input) {
      if (!inputs.contains(input)) return can_repeat(input, inputs, ops);
      return sources_.is_steady_from(index, variable_value(input));
    });
  }

  /// Alone, an op gains only where libtorch's kernel is slow.
  bool is_worthwhile(const ElementwiseRun& run) const {
    const std::string& type = op(run.begin).type();
    return run.ops.size() > 1 ||
           (!for_cuda_ && (type.starts_with("aten::gelu") || type == "aten::tanh"));
  }

  pb::Op fuse(const ElementwiseRun& run, const std::vector<int>& uses) const {
    ElementwiseFormula formula;
    std::vector<int> outputs;
    // All of the run's operands are there at the latest of its stages.
    pb::Op fused = op(run.begin);
    for (const int index : run.ops) {
      formula.add(op(index));
      if (index < run.begin) continue;
      const int position = op(index).position();
      if ((position > fused.position()) == (fused.role() == pb::FORWARD))
        fused.set_position(position);
      const int result = op(index).results(0).variable();
      if (uses[result] > 0) outputs.push_back(result);
    }
    for_cuda_ ? formula.finish_for_cuda(outputs, program_.variables(), fused)
              : formula.finish(outputs, fused);
    return fused;
  }

  pb::Program& program_;
  Sources sources_;
  bool for_cuda_;
  size_t most_ops_;
};

}  // namespace

void fuse_elementwise(pb::Program& program) { ElementwiseFuser(program, false).run(); }

void fuse_elementwise_for_cuda(pb::Program& program) { ElementwiseFuser(program, true).run(); }

}  // namespace tugline
