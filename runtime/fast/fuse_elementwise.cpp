#include <algorithm>
#include <set>

#include "runtime/fast/formula.h"
#include "runtime/fast/passes.h"
#include "runtime/program/sources.h"

namespace tugline {
namespace {

// The steps' blocks then fit in the first-level cache, or nearly.
constexpr size_t kMostFusedOps = 24;

/// Neighbouring ops of one module, on tensors of one size.
struct ElementwiseRun {
  int begin;
  int end;
  /// The indices of those ops, and of the earlier ones that it repeats.
  std::set<int> ops = {};
};

class ElementwiseFuser {
 public:
  explicit ElementwiseFuser(pb::Program& program) : program_(program), sources_(program) {}

  void run() && {
    std::vector<ElementwiseRun> runs = find_runs();
    for (ElementwiseRun& each : runs) add_repeats(each);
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

  bool is_fusible(int index) const {
    if (!ElementwiseFormula::knows(op(index))) return false;
    return std::ranges::all_of(variables_of(op(index)), [&](int variable) {
      const pb::Value value = variable_value(variable);
      return sources_.is_plain(value) && !sources_[value].sizes().empty() &&
             std::ranges::equal(sources_[value].sizes(), sizes_at(index));
    });
  }

  std::vector<ElementwiseRun> find_runs() const {
    std::vector<ElementwiseRun> runs;
    for (int i = 0; i < program_.ops_size(); ++i) {
      if (!is_fusible(i)) continue;
      const bool goes_on =
          !runs.empty() && runs.back().end == i && runs.back().ops.size() < kMostFusedOps &&
          op(i).role() == op(i - 1).role() && op(i).module() == op(i - 1).module() &&
          std::ranges::equal(sizes_at(i), sizes_at(i - 1));
      if (!goes_on) runs.push_back({i, i});
      runs.back().ops.insert(runs.back().end++);
    }
    return runs;
  }

  /// A backward run repeats the forward ops whose results it reads, if it needs no new input for
  /// that.
  void add_repeats(ElementwiseRun& run) const {
    if (op(run.begin).role() != pb::BACKWARD) return;
    std::set<int> inputs;
    for (const int index : run.ops) {
      for (const int input : inputs_of(op(index))) {
        if (!makes(run, input)) inputs.insert(input);
      }
    }
    for (const int input : inputs) {
      std::set<int> repeats = run.ops;
      if (can_repeat(input, inputs, repeats)) run.ops = std::move(repeats);
    }
  }

  bool can_repeat(int variable, const std::set<int>& inputs, std::set<int>& ops) const {
    const pb::Value value = variable_value(variable);
    const int index = sources_.maker(value);
    if (index < 0 || op(index).role() != pb::FORWARD || !sources_.is_steady(value) ||
        !is_fusible(index) || ops.size() >= kMostFusedOps) {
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
    return run.ops.size() > 1 || type.starts_with("aten::gelu") || type == "aten::tanh";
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
    formula.finish(outputs, fused);
    return fused;
  }

  pb::Program& program_;
  Sources sources_;
};

}  // namespace

void fuse_elementwise(pb::Program& program) { ElementwiseFuser(program).run(); }

}  // namespace tugline
