#include "runtime/ir/verifier.h"

#include <algorithm>
#include <unordered_set>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/ir/traits.h"
#include "runtime/tensor/dtype.h"

namespace tugline::ir {
namespace {

using Indices = google::protobuf::RepeatedField<int32_t>;

struct BodyView {
  const Ops& ops;
  /// It has the channels. A `pb::Program` has an empty one.
  const pb::Body& body;
};

class Verifier {
 public:
  Verifier(const Variables& variables, Inputs inputs)
      : variables_(variables), inputs_(inputs), definitions_(variables.size()) {}

  std::optional<std::string> run(const std::vector<BodyView>& bodies, const Indices& feeds,
                                 const Indices& fetches) && {
    try {
      for (int i = 0; i < variables_.size(); ++i) check_variable(i);
      for (const int feed : feeds) definition(feed).is_external = true;
      for (body_ = 0; body_ < std::ssize(bodies); ++body_) find_definitions(bodies[body_]);
      for (body_ = 0; body_ < std::ssize(bodies); ++body_) {
        for (const pb::Op& op : bodies[body_].ops) check_op(op, nullptr);
      }
      op_ = nullptr;
      for (const int fetch : fetches) check_defined(fetch);
    } catch (const Error& error) {
      return error.what();
    }
    return std::nullopt;
  }

 private:
  /// The variables that the ops of a block can read.
  using Visible = std::unordered_set<int>;

  struct Definition {
    /// A feed, a channel or more than one body gives it a value.
    bool is_external = false;
    /// The body whose ops produce it.
    int body = -1;
    /// The last producer that the check has passed.
    const pb::Op* producer = nullptr;
  };

  template <class... Parts>
  void require(bool holds, const Parts&... message) const {
    if (holds) return;
    throw Error(pb::Failure::INTERNAL, op_ != nullptr ? cat("in ", op_->type(), ", ") : "",
                message...);
  }

  Definition& definition(int index) {
    require(index >= 0 && index < variables_.size(), "there is no variable ", index);
    return definitions_[index];
  }

  void check_variable(int index) {
    const pb::Variable& variable = variables_[index];
    definition(variable.storage());
    definition(variable.parameter());
    require(variables_[variable.storage()].storage() == variable.storage(), "the storage of %",
            index, " is itself a view");
    auto is_negative = [](int64_t number) { return number < 0; };
    require(variable.offset() >= 0 && std::ranges::none_of(variable.sizes(), is_negative) &&
                std::ranges::none_of(variable.strides(), is_negative) &&
                (variable.strides().empty() || variable.strides_size() == variable.sizes_size()),
            "%", index, " has invalid sizes or strides");
  }

  /// The task graph orders the bodies, so a value from another body counts as defined.
  void find_definitions(const BodyView& view) {
    for (const pb::Channel& channel : view.body.receives()) {
      for (const int received : channel.variables()) definition(received).is_external = true;
    }
    for (const pb::Channel& channel : view.body.sends()) {
      for (const int sent : channel.variables()) definition(sent);
    }
    for (const Indices* indices : {&view.body.frees(), &view.body.finite()}) {
      for (const int index : *indices) definition(index);
    }
    if (view.body.has_condition()) definition(view.body.condition());
    for (const pb::Op& op : view.ops) {
      for_each_variable(op.results(), [&](int output) {
        Definition& entry = definition(output);
        entry.is_external |= entry.body >= 0 && entry.body != body_;
        entry.body = body_;
      });
    }
  }

  void check_defined(int index) {
    const Definition& entry = definition(index);
    const pb::Variable& variable = variables_[index];
    const bool is_temporary = variable.kind() == pb::Variable::TEMPORARY;
    if (entry.is_external || (!is_temporary && variable.kind() != pb::Variable::FEED)) return;
    if (entry.body == body_ && entry.producer != nullptr) {
      require(op_->role() != pb::FORWARD || entry.producer->role() != pb::BACKWARD,
              "a forward op reads %", index, ", which a backward op produces");
    } else if (entry.body == body_) {
      require(variable.lazy() || (inputs_ == Inputs::kImplicit && !is_temporary), "%", index,
              " is used before it is defined");
    } else {
      require(entry.body >= 0 || variable.lazy() || inputs_ == Inputs::kImplicit, "%", index,
              " is used and never defined");
    }
  }

  void check_op(const pb::Op& op, Visible* visible) {
    op_ = &op;
    require(!op.type().empty(), "an op has no type");
    require(pb::Role_IsValid(op.role()), "the role ", op.role(), " is unknown");
    for_each_variable(op.arguments(), [&](int input) {
      if (visible == nullptr) return check_defined(input);
      require(visible->contains(input), "%", input, " is not visible in the block");
    });
    auto check_mutable = [&](int index) {
      definition(index);
      require(variables_[index].kind() != pb::Variable::CONSTANT, "the constant %", index,
              " is changed");
    };
    std::ranges::for_each(op.writes(), check_mutable);
    std::ranges::for_each(op.aliases(), check_mutable);
    for_each_variable(op.results(), [&](int output) {
      check_mutable(output);
      if (visible != nullptr) visible->insert(output);
      if (visible == nullptr) definitions_[output].producer = &op;
    });
    check_blocks(op);
  }

  void check_blocks(const pb::Op& op) {
    if (op.type() == kCondOp) {
      require(op.blocks_size() == 2 && !op.arguments().empty() && op.arguments(0).has_variable(),
              "there must be a predicate and two blocks");
    } else {
      require(op.blocks_size() <= 1, "there is more than one block");
    }
    for (const pb::Block& block : op.blocks()) {
      Visible visible;
      for_each_variable(op.arguments(), [&](int input) { visible.insert(input); });
      for (const pb::Op& inner : block.ops()) check_op(inner, &visible);
    }
  }

  const Variables& variables_;
  Inputs inputs_;
  std::vector<Definition> definitions_;
  int body_ = 0;
  const pb::Op* op_ = nullptr;
};

}  // namespace

std::optional<std::string> verify(const pb::Program& program, Inputs inputs) {
  for (const int fetch : program.finite()) {
    if (fetch < 0 || fetch >= program.fetches_size()) return cat("there is no fetch ", fetch);
  }
  return Verifier(program.variables(), inputs)
      .run({{program.ops(), pb::Body::default_instance()}}, program.feeds(), program.fetches());
}

std::optional<std::string> verify(const pb::RankProgram& program, Inputs inputs) {
  std::vector<BodyView> bodies;
  for (const pb::Body& body : program.bodies()) bodies.push_back({body.ops(), body});
  return Verifier(program.variables(), inputs).run(bodies, program.feeds(), program.fetches());
}

void check_stored(const pb::Program& program, Inputs inputs) {
  std::optional<std::string> violation = verify(program, inputs);
  std::unordered_set<std::string_view> names;
  for (const pb::Variable& variable : program.variables()) {
    parse_dtype(variable.dtype());
    if (!variable.name().empty() && !names.insert(variable.name()).second)
      violation = "two variables have the same name";
  }
  if (violation)
    throw Error(pb::Failure::CONFIG, "its contents are not a valid program: ", *violation);
}

void refuse_python(const Ops& ops) {
  for (const pb::Op& op : ops) {
    if (has_trait(op, kPython)) {
      throw Error(pb::Failure::CONFIG, "the op at ", op.source(),
                  " runs Python, and a program file holds none");
    }
    for (const pb::Block& block : op.blocks()) refuse_python(block.ops());
  }
}

}  // namespace tugline::ir
