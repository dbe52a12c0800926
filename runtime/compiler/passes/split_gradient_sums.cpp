#include <algorithm>
#include <map>

#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/ir/sources.h"

namespace tugline {
namespace {

class SumSplitter {
 public:
  explicit SumSplitter(pb::Program& program) : program_(program), sources_(program) {}

  void run() && {
    for (int i = 0; i < program_.ops_size(); ++i) {
      const pb::Op& op = program_.ops(i);
      if (!sources_.adds_to_gradient(op)) continue;
      // A hook that reads the gradient must see all of it.
      const pb::Value& sum = op.arguments(0);
      if (sources_.uses(sum) == 1 && is_sum(op.arguments(1), sum)) split(i, op.arguments(1), sum);
    }
    Ops ops;
    for (int i = 0; i < program_.ops_size(); ++i) {
      const auto replaced = replacements_.find(i);
      replaced != replacements_.end() ? ops.MergeFrom(replaced->second)
                                      : void(*ops.Add() = program_.ops(i));
    }
    program_.mutable_ops()->Swap(&ops);
  }

 private:
  bool is_sum(const pb::Value& value, const pb::Value& gradient) const {
    const pb::Op* op = sources_.sole_source(value, "aten::add.Tensor");
    auto is_alike = [&](const pb::Value& term) {
      return term.has_variable() && !sources_[term].sparse() &&
             sources_[term].dtype() == sources_[gradient].dtype() &&
             std::ranges::equal(sources_[term].sizes(), sources_[gradient].sizes()) &&
             sources_.maker(term) >= 0 && sources_.is_steady(term);
    };
    return op != nullptr && is_literal(op->arguments(2), 1) && sources_.is_steady(value) &&
           is_alike(op->arguments(0)) && is_alike(op->arguments(1));
  }

  /// The op at `index` read `whole`. Each term is now added where the sum read it.
  void split(int index, const pb::Value& whole, const pb::Value& gradient) {
    const int partial = add_partial_sum(program_, gradient.variable());
    replacements_[index];
    for (std::vector<int> sums{sources_.maker(whole)}; !sums.empty();) {
      const int at = sums.back();
      sums.pop_back();
      Ops& additions = replacements_[at];
      for (const pb::Value& term : {program_.ops(at).arguments(0), program_.ops(at).arguments(1)}) {
        if (is_sum(term, gradient)) {
          sums.push_back(sources_.maker(term));
          continue;
        }
        const pb::Op& maker = program_.ops(sources_.maker(term));
        pb::Op& addition = *additions.Add() = program_.ops(at);
        if (maker.role() == pb::BACKWARD) addition.set_position(maker.position());
        set_call(addition, "aten::add_.Tensor", {variable_value(partial), term, integer_value(1)},
                 {partial});
      }
    }
  }

  pb::Program& program_;
  Sources sources_;
  /// By the index of an op.
  std::map<int, Ops> replacements_;
};

}  // namespace

void split_gradient_sums(pb::Program& program) { SumSplitter(program).run(); }

}  // namespace tugline
