// Faults that clang-tidy must find although it skips the libraries. Each line names its check.

#include <library.h>

#include <string>
#include <utility>
#include <vector>

int* at_file_scope = 0;  // finds modernize-use-nullptr

LIBRARY_TEST(declared_by_a_macro) {
  int* pointer = 0;  // finds modernize-use-nullptr
}

template <class T>
struct library::Traits<T*> {
  static double half(T value) { return value / 2 * 1.0; }  // finds bugprone-integer-division
};

namespace ours {

using std::pair;  // finds misc-unused-using-decls

class Tensor;  // finds bugprone-forward-declaration-namespace

class lower_case {};  // finds readability-identifier-naming

int two__underscores;  // finds bugprone-reserved-identifier

bool copies(std::vector<int> values) {  // finds performance-unnecessary-value-param
  return values.size() == 0;            // finds readability-container-size-empty
}

std::string moves(std::string text) {
  const std::string taken = std::move(text);
  return taken + text;  // finds bugprone-use-after-move
}

void throws_in_the_library() noexcept { library::fail(); }  // finds bugprone-exception-escape

double instantiates_by_the_library() {
  library::call([](auto value) { return value / 2 * 1.0; });  // finds bugprone-integer-division
  return library::Traits<int*>::half(1);
}

}  // namespace ours
