#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>

#include "messages/program.pb.h"

namespace tugline {

/// The dispatcher's operator of that name. It loads the extensions if it must, and throws a CAPTURE
/// error if they lack it too.
c10::OperatorHandle find_operator(const std::string& type, const pb::Extensions& extensions);

/// Whether the operator can only compute on the CPU, as Python code and some C++ extensions can.
bool is_host_only(const c10::OperatorHandle& op);

/// Calls such an operator on copies of its tensors, and leaves its results on `device`. What it
/// writes, by its schema or by `also_written`, is copied back. This waits for the device.
void call_on_host(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack,
                  const std::vector<at::Tensor>& also_written, c10::Device device);

/// Names the op and its place in the model, for an error message.
std::string describe(const pb::Op& op);

}  // namespace tugline
