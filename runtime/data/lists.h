#pragma once

#include <string_view>
#include <vector>

/// The items of a cell that holds several values. They replace what `items` held, and are trimmed.
namespace tugline {

/// Such as [1, 2], ['a', 'b'], NumPy's [1 2] or PostgreSQL's {1,2}.
constexpr bool is_in_brackets(std::string_view text) {
  return text.size() >= 2 && ((text.front() == '[' && text.back() == ']') ||
                              (text.front() == '{' && text.back() == '}'));
}

/// Lists within the list are flattened.
void split_bracketed(std::string_view text, std::vector<std::string_view>& items);

void split_at(std::string_view text, std::string_view separator,
              std::vector<std::string_view>& items);

}  // namespace tugline
