#pragma once

#include <cstdio>
#include <functional>
#include <stdexcept>
#include <string>

#include "cuda/nccl/group.h"

/// For checks that must build where there is no GoogleTest.
namespace tugline {

inline void expect(bool holds, const std::string& otherwise) {
  if (!holds) throw std::logic_error(otherwise);
}

inline void expect_failure(const std::string& cause, const std::function<void()>& work) {
  std::string message = "nothing";
  try {
    work();
  } catch (const NcclError& error) {
    message = error.what();
  }
  expect(message.find(cause) != std::string::npos, "expected '" + cause + "', and got " + message);
}

/// Prints a line, and returns whether the case passed.
inline bool run_case(const char* name, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    std::printf("FAILED %s: %s\n", name, error.what());
    return false;
  }
  std::printf("PASSED %s\n", name);
  return true;
}

}  // namespace tugline
