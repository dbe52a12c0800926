#include "runtime/ir/listing.h"

#include <boost/algorithm/string.hpp>

#include <array>
#include <charconv>
#include <iomanip>

#include "runtime/base/text.h"
#include "runtime/tensor/layout.h"

namespace tugline {
namespace {

constexpr size_t kLongestText = 40;

std::string name_of(int index, const Variables& variables) {
  return variables[index].name().empty() ? cat(kAnonymous, index) : variables[index].name();
}

std::string declared(int index, const Variables& variables) {
  const pb::Variable& variable = variables[index];
  const std::string device = boost::to_lower_copy(pb::Variable::Device_Name(variable.device()));
  return cat(name_of(index, variables), ": ", variable.dtype(), sizes_of(variable),
             variable.device() == pb::Variable::ANY ? "" : " on " + device);
}

/// The shortest text that reads back as the same number.
std::string number(double real) {
  std::array<char, 32> digits{};
  const std::string text(digits.begin(), std::to_chars(digits.begin(), digits.end(), real).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string joined(const Values& values, const Variables& variables);

std::string shown(const pb::Value& value, const Variables& variables) {
  switch (value.value_case()) {
    case pb::Value::kVariable:
      return name_of(value.variable(), variables);
    case pb::Value::kInteger:
      return cat(value.integer());
    case pb::Value::kReal:
      return number(value.real());
    case pb::Value::kBoolean:
      return value.boolean() ? "True" : "False";
    case pb::Value::kComplex:
      return cat("complex(", number(value.complex().real()), ", ", number(value.complex().imag()),
                 ")");
    case pb::Value::kText:
      return value.text().size() > kLongestText ? "\"...\"" : cat(std::quoted(value.text()));
    case pb::Value::kList:
      return cat("[", joined(value.list().items(), variables), "]");
    case pb::Value::VALUE_NOT_SET:
      return "None";
    default:
      return value.dtype() + value.device() + value.layout() + value.memory_format();
  }
}

std::string joined(const Values& values, const Variables& variables) {
  std::vector<std::string> texts;
  for (const pb::Value& value : values) texts.push_back(shown(value, variables));
  return boost::join(texts, ", ");
}

std::string op_lines(const pb::Op& op, const Variables& variables, const std::string& indent) {
  std::vector<std::string> results;
  for (const int output : outputs_of(op)) results.push_back(declared(output, variables));
  std::string text = cat(boost::join(results, ", "), results.empty() ? "" : " = ", op.type(), "(",
                         joined(op.arguments(), variables), ")");
  const bool is_pass = op.role() == pb::FORWARD || op.role() == pb::BACKWARD;
  const std::string file = op.source().substr(op.source().rfind('/') + 1);
  const std::string place = boost::trim_copy(cat(op.module(), " ", file));
  if (is_pass && !place.empty()) text += "  # " + place;
  for (int i = 0; i < op.blocks_size(); ++i) {
    text += cat("\n", indent, "  block ", i, ":");
    const std::string deeper = indent + "    ";
    for (const pb::Op& inner : op.blocks(i).ops())
      text += "\n" + deeper + op_lines(inner, variables, deeper);
  }
  return text;
}

}  // namespace

std::string role_name(pb::Role role) { return boost::to_lower_copy(pb::Role_Name(role)); }

std::string listing(const pb::Op& op, const Variables& variables) {
  return op_lines(op, variables, "");
}

std::string listing(const ir::Graph& graph) {
  const std::vector<int> reads = graph.live_ins();
  std::string text = cat("program of ", graph.size(), " ops");
  for (const bool persistent : {false, true}) {
    for (const int index : reads) {
      if (is_persistent(graph[index]) != persistent) continue;
      text += cat("\n", persistent ? "state " : "input ", declared(index, graph.variables()));
    }
  }
  const auto width = static_cast<int>(cat(graph.size()).size());
  for (int i = 0; i < graph.size(); ++i) {
    const std::string head =
        cat(std::setw(width), i, " ", std::left, std::setw(9), role_name(graph.op(i).role()));
    text += "\n" + head + op_lines(graph.op(i), graph.variables(), std::string(head.size(), ' '));
  }
  return text;
}

}  // namespace tugline
