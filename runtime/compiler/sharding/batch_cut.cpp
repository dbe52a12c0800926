#include "runtime/compiler/sharding/batch_cut.h"

#include <algorithm>

#include "runtime/compiler/cost/cost.h"

namespace tugline::sharding {
namespace {

// The tail runs on the caller alone, while the stages wait.
constexpr double kMaxTailToBodyRatio = 0.5;
constexpr double kNegligibleSeconds = 1e-3;

class BatchCutter {
 public:
  BatchCutter(const pb::Program& program, const BatchQuery& query)
      : program_(program), query_(query), axis_(follow_batch_axis(program, query)) {}

  BatchCut run() && {
    for (int i = 0; i < program_.ops_size(); ++i) {
      if (axis_.is_live[i]) classify(i);
    }
    for (const int fetch : program_.fetches()) join(fetch, program_.ops_size() - 1);
    check_cost();
    find_denominators();
    find_linear_fetches();
    return std::move(cut_);
  }

 private:
  using Kind = BatchValue::Kind;
  enum Degree : uint8_t { kConstant, kFirst, kHigher };

  void classify(int index) {
    const pb::Op& op = program_.ops(index);
    const std::vector<int> used = variables_of(op);
    const std::vector<int> outputs = outputs_of(op);
    if (std::ranges::all_of(used, [&](int v) { return is_early(v); })) cut_.early.push_back(index);
    for (const int written : op.writes()) {
      const pb::Variable& memory = variable(storage(written));
      const bool is_cut_feed = query_.feeds.contains(storage(written));
      if (memory.kind() == pb::Variable::STATE) cut_.statistics.push_back(index);
      if (memory.kind() == pb::Variable::FEED && !is_cut_feed)
        refuse(index, "it changes a part of the batch that all rows share");
      if (memory.kind() != pb::Variable::TEMPORARY && axis_.is_in_tail[index])
        refuse(axis_.origins[index],
               "rows mix there, and the result is written to " + memory.name());
    }
    if (axis_.is_in_tail[index]) {
      cut_.tail.push_back(index);
      for (const int input : inputs_of(op)) join(input, index);
      return;
    }
    const auto is_shared = [&](int v) {
      return value(v).is_replicated() && !axis_.is_local[storage(v)];
    };
    if (ir::is_random(op) &&
        std::ranges::all_of(outputs.empty() ? changes_of(op) : outputs, is_shared)) {
      cut_.drawn_once.push_back(index);
    }
    if (has_trait(op, ir::kNllLoss) &&
        value(outputs.at(0)).placement.reduce == ir::ReduceOp::kMean) {
      cut_.nll_losses.push_back(index);
    }
  }

  void join(int index, int reader) {
    const BatchValue& found = value(index);
    if (found.kind == Kind::kTail) return;
    if (found.kind == Kind::kOpaque)
      return refuse(found.placement.origin, "there is no rule to cut it");
    if (found.is_replicated() && !is_early(index) && variable(index).sizes_size() > 0 &&
        axis_.is_in_tail[reader] && is_layer(program_.ops(reader), program_.variables())) {
      refuse(axis_.origins[reader], "rows mix there, and more layers follow");
    }
    if ((is_early(index) && !found.placement.is_partial()) || !joined_.insert(index).second) return;
    cut_.joins.push_back({index, placement_of_join(index), is_early(index),
                          axis_.overwritten.contains(storage(index))});
  }

  ir::Placement placement_of_join(int index) const {
    const BatchValue& found = value(index);
    if (found.is_sharded() || found.placement.is_partial()) return found.placement;
    // Each micro-batch has statistics of its own, which are averaged.
    const bool is_float = variable(index).dtype().find("float") != std::string::npos;
    const bool is_mean = axis_.is_local[storage(index)] && is_float;
    return is_mean ? ir::Placement::partial(ir::ReduceOp::kMean) : ir::Placement();
  }

  /// Uses the CPU's costs on any device, so that the cut does not depend on the host.
  void check_cost() {
    double body = 0;
    double tail = 0;
    std::pair<double, int> costliest{0, -1};
    std::pair<double, int> costliest_repeat{0, -1};
    double repeated = 0;
    std::set<int> unsplit;
    for (const int feed : program_.feeds()) {
      if (!query_.feeds.contains(feed) && variable(feed).sizes_size() > 0) unsplit.insert(feed);
    }
    for (int i = 0; i < program_.ops_size(); ++i) {
      if (!axis_.is_live[i]) continue;
      const pb::Op& op = program_.ops(i);
      double seconds = op_seconds(op, program_.variables(), Processor::kCpu);
      const std::vector<int> inputs = inputs_of(op);
      if (axis_.is_in_tail[i]) {
        for (const int input : inputs) {
          if (joined_.contains(input))
            seconds += crossing_seconds(byte_count(variable(input)), Processor::kCpu);
        }
        tail += seconds;
        costliest = std::max(costliest, {seconds, axis_.origins[i]});
        continue;
      }
      const auto is_replicated = [&](int v) { return value(v).is_replicated(); };
      if (!std::ranges::all_of(variables_of(op), is_replicated)) {
        body += seconds;
      } else if (std::ranges::any_of(inputs, [&](int v) { return unsplit.contains(v); })) {
        std::ranges::copy(outputs_of(op), std::inserter(unsplit, unsplit.end()));
        repeated += seconds * static_cast<double>(query_.rows) /
                    static_cast<double>(query_.micro_batch_rows);
        costliest_repeat = std::max(costliest_repeat, {seconds, i});
      }
    }
    const double most = std::max(kMaxTailToBodyRatio * body, kNegligibleSeconds);
    if (tail > most) refuse(costliest.second, "rows mix there, and too much work follows");
    if (repeated > most)
      refuse(costliest_repeat.second,
             "each micro-batch would repeat it, on a tensor that is not cut");
    const auto has_rows = [&](const Join& each) {
      return !each.is_early && !each.placement.is_replicated();
    };
    const bool is_trained = !query_.differentiable.empty();
    if ((is_trained || costliest.second >= 0) && std::ranges::none_of(cut_.joins, has_rows))
      refuse(costliest.second, "no layer keeps the rows apart");
  }

  void find_denominators() {
    for (const Join& each : cut_.joins) {
      const auto only_divides = [&](int index) {
        const pb::Op& op = program_.ops(index);
        const std::vector<int> inputs = inputs_of(op);
        return std::ranges::count(inputs, each.variable) == 0 ||
               (ir::base_name(op.type()) == "div" && op.arguments_size() == 2 &&
                inputs[0] != each.variable);
      };
      if (each.is_early && each.placement.reduce == ir::ReduceOp::kSum &&
          variable(each.variable).sizes().empty() &&
          std::ranges::count(program_.fetches(), each.variable) == 0 &&
          std::ranges::all_of(cut_.tail, only_divides)) {
        cut_.denominators.push_back(each.variable);
      }
    }
  }

  void find_linear_fetches() {
    // For each storage, its degree as a polynomial in the joined sums and means.
    std::vector<Degree> degrees(program_.variables_size(), kConstant);
    std::vector<int> origins(program_.variables_size(), -1);
    for (int i = 0; i < program_.variables_size(); ++i) {
      if (value(i).has_rows()) degrees[storage(i)] = kHigher;
    }
    for (const Join& each : cut_.joins) {
      const bool is_linear = each.placement.reduce == ir::ReduceOp::kSum ||
                             each.placement.reduce == ir::ReduceOp::kMean;
      if (!each.placement.is_replicated() &&
          std::ranges::count(cut_.denominators, each.variable) == 0)
        degrees[storage(each.variable)] = is_linear ? kFirst : kHigher;
    }
    for (const int index : cut_.tail) {
      const pb::Op& op = program_.ops(index);
      std::vector<Degree> given;
      int origin = -1;
      for (const int input : inputs_of(op)) {
        given.push_back(degrees[storage(input)]);
        origin = std::max(origin, origins[storage(input)]);
      }
      const Degree degree = degree_of(op, given);
      if (degree == kHigher && origin < 0) origin = index;
      for (const auto& results : {outputs_of(op), changes_of(op)}) {
        for (const int result : results) {
          degrees[storage(result)] = std::max(degrees[storage(result)], degree);
          origins[storage(result)] = origin;
        }
      }
    }
    for (const int fetch : program_.fetches())
      cut_.is_linear.push_back(degrees[storage(fetch)] <= kFirst);
    if (!program_.fetches().empty()) cut_.mixing_op = origins[storage(program_.fetches(0))];
  }

  Degree degree_of(const pb::Op& op, const std::vector<Degree>& given) const {
    // Each micro-batch would draw its own numbers.
    if (ir::is_random(op)) return kHigher;
    const Degree highest = given.empty() ? kConstant : std::ranges::max(given);
    const std::string_view name = ir::base_name(op.type());
    const bool rounds = std::ranges::any_of(outputs_of(op), [&](int v) {
      return name == "_to_copy" && variable(v).dtype().find("float") == std::string::npos;
    });
    if (highest != kFirst || (has_trait(op, ir::kAffine) && !rounds)) return highest;
    const bool is_alone = std::ranges::count(given, kFirst) == 1;
    const bool divides = name == "div" && op.arguments_size() == 2 && given[0] == kFirst;
    return is_alone && (name == "mul" || divides) ? kFirst : kHigher;
  }

  void refuse(int op, const std::string& reason) {
    if (!cut_.obstacle.empty()) return;
    cut_.obstacle = reason;
    cut_.obstacle_op = op;
  }

  bool is_early(int index) const { return axis_.is_early[storage(index)]; }
  const BatchValue& value(int index) const { return axis_.values[index]; }
  const pb::Variable& variable(int index) const { return program_.variables(index); }
  int storage(int index) const { return variable(index).storage(); }

  const pb::Program& program_;
  const BatchQuery& query_;
  BatchAxis axis_;
  std::set<int> joined_;
  BatchCut cut_;
};

}  // namespace

BatchCut cut_batch(const pb::Program& program, const BatchQuery& query) {
  return BatchCutter(program, query).run();
}

}  // namespace tugline::sharding
