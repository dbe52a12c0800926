// Stands in for a system header of faults.cpp.
#pragma once

namespace library {

class Tensor {};

template <class T>
struct Traits;

template <class Function>
void call(Function function) {
  function(1);
}

inline void fail() { throw 1; }

}  // namespace library

#define LIBRARY_TEST(name) void library_test_##name()
