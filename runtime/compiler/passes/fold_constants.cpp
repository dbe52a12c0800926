#include <algorithm>
#include <map>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/freezing_passes.h"
#include "runtime/exec/executor.h"

namespace tugline {
namespace {

// A larger result is kept only in place of a weight, never beside one.
constexpr int64_t kSmallBytes = int64_t{1} << 20;

bool reads_only_constants(const Draft& draft, const pb::Op& op) {
  return std::ranges::all_of(inputs_of(op), [&](int input) {
    return draft.variable(input).kind() == pb::Variable::CONSTANT ||
           draft.weight(variable_value(input)) != nullptr;
  });
}

/// Of its results that are not views.
int64_t bytes_made(const Draft& draft, const pb::Op& op) {
  std::set<int> known;
  for (const int input : inputs_of(op)) known.insert(draft.variable(input).storage());
  int64_t bytes = 0;
  for (const int output : outputs_of(op)) {
    const pb::Variable& made = draft.variable(output);
    if (!known.contains(made.storage())) bytes += byte_count(made);
  }
  return bytes;
}

/// Of the weights that nothing but these equal ops reads.
int64_t bytes_replaced(const Drafts& drafts, const std::vector<Occurrence>& equals) {
  const std::multiset<std::string> read = drafts.names_read();
  int64_t bytes = 0;
  for (const int input : inputs_of(*equals[0].op)) {
    const pb::Variable& operand = equals[0].draft->variable(input);
    if (read.count(operand.name()) == equals.size()) bytes += byte_count(operand);
  }
  return bytes;
}

/// Nothing if the op fails: it must then do so in a request, which reports it.
std::optional<std::vector<at::Tensor>> evaluate(const Draft& draft, pb::Op op, State& state) {
  pb::RankProgram program;
  renumber(op, [&](int index) {
    *program.add_variables() = draft.variable(index);
    program.mutable_variables()->rbegin()->set_storage(program.variables_size() - 1);
    return program.variables_size() - 1;
  });
  for (const int output : outputs_of(op)) program.add_fetches(output);
  *program.add_bodies()->add_ops() = std::move(op);
  try {
    const std::atomic<bool> never = false;
    std::vector<at::Tensor> results = Executor(std::move(program), state).run_once({}, {}, never);
    if (std::ranges::all_of(results, &at::Tensor::defined)) return results;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool fold(Drafts& drafts, const std::vector<Occurrence>& equals) {
  const auto [draft, op] = equals[0];
  const int64_t bytes = bytes_made(*draft, *op);
  const bool is_large = bytes > kSmallBytes;
  // A cast to a wider type doubles a weight.
  if (is_large && bytes > 2 * bytes_replaced(drafts, equals)) return false;
  const auto results = evaluate(*draft, *op, drafts.state());
  if (!results) return false;

  std::vector<std::string> names;
  for (const at::Tensor& result : *results) names.push_back(drafts.store(result));
  for (const Occurrence& each : equals) {
    const std::vector<int> outputs = outputs_of(*each.op);
    for (size_t i = 0; i < outputs.size(); ++i) each.draft->make_weight(outputs[i], names.at(i));
    each.op->Clear();
  }
  if (is_large) drafts.release_unread();
  return true;
}

}  // namespace

void fold_constants(Drafts& drafts) {
  for (bool has_folded = true; has_folded;) {
    std::map<std::string, std::vector<Occurrence>> ready;
    for (const Draft& draft : drafts) {
      for (pb::Op& op : draft.ops()) {
        if (reads_only_constants(draft, op) && draft.is_pure(op)) {
          ready[draft.fingerprint(op)].push_back({&draft, &op});
        }
      }
    }
    has_folded = false;
    for (const auto& [fingerprint, equals] : ready) has_folded |= fold(drafts, equals);
  }
}

}  // namespace tugline
