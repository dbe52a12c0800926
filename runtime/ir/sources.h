#pragma once

#include <string_view>
#include <vector>

#include "runtime/ir/ops.h"

namespace tugline {

/// Where a program's variables come from and how they are used, as of its construction. A pass may
/// change ops in place meanwhile, but not move them.
class Sources {
 public:
  explicit Sources(pb::Program& program);

  const pb::Variable& operator[](const pb::Value& value) const {
    return program_.variables(value.variable());
  }

  int uses(const pb::Value& value) const { return uses_[value.variable()]; }

  /// The index of the op that makes `value`, or -1.
  int maker(const pb::Value& value) const;

  /// That op if it is of `type`, or null.
  pb::Op* source(const pb::Value& value, std::string_view type) const;
  /// The same, if also nothing else reads `value`.
  pb::Op* sole_source(const pb::Value& value, std::string_view type) const;

  /// Whether no op changes its memory in place, from the op at `index` on.
  bool is_steady_from(int index, const pb::Value& value) const;
  /// Whether it keeps the value that it was made with.
  bool is_steady(const pb::Value& value) const { return is_steady_from(maker(value) + 1, value); }
  /// Whether no op gives a variable on its memory another shape.
  bool keeps_shape(const pb::Value& value) const { return !reshaped_[(*this)[value].storage()]; }

  /// Whether it is a dense float32 tensor.
  bool is_float(const pb::Value& value) const;
  /// Whether it also has fixed sizes, is not empty, and lies in row-major order.
  bool is_plain(const pb::Value& value) const;

  /// Whether the op is `gradient += x`, for a dense gradient.
  bool adds_to_gradient(const pb::Op& op) const;

 private:
  pb::Program& program_;
  std::vector<int> uses_;
  std::vector<int> makers_;
  /// By storage.
  std::vector<int> last_writes_;
  std::vector<bool> reshaped_;
};

}  // namespace tugline
