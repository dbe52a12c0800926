#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/ir/ops.h"
#include "runtime/program/program.h"
#include "runtime/tensor/frame.h"

namespace tugline {

/// Writes a small program in C++, where there is no capture. It runs each op on example tensors to
/// learn the sizes of its result.
class ProgramWriter {
 public:
  pb::Value input(const std::string& name, const at::Tensor& example);

  /// Calls an operator that returns one tensor and changes none, such as "aten::add.Tensor". It
  /// takes every argument of its schema, defaults too.
  pb::Value call(const std::string& type, std::initializer_list<pb::Value> arguments);

  /// An output may have the name of an input, and then replaces it.
  Program finish(const std::map<std::string, pb::Value>& outputs) const;

 private:
  void describe(int index);

  pb::Program program_;
  Frame examples_;
};

}  // namespace tugline
