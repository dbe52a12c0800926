#pragma once

#include <string>

namespace torch {
class Library;
}

/// Programs are captured on the CPU, so they hold some ops that a GPU lacks, or for which it
/// refuses what the CPU accepts. Each has a twin that runs on any device and never waits for it.
namespace tugline {

/// The name of an operator with the same arguments and results, or null if none is needed.
const char* portable_twin(const std::string& op_type);
bool is_portable_twin(const std::string& op_type);

void define_portable_twins(torch::Library& library);

}  // namespace tugline
