#pragma once

#include <string_view>
#include <vector>

/// Splits a cell that holds several values. The trimmed items replace the contents of `items`.
namespace tugline {

/// Recognises lists such as [1, 2], ['a', 'b'], (1, 2), NumPy's [1 2] or PostgreSQL's {1,2}.
constexpr bool is_in_brackets(std::string_view text) {
  if (text.size() < 2) return false;
  // In round brackets, (1,234) is an amount and (not set) a remark.
  if (text.front() == '(')
    return text.back() == ')' &&
           (text.ends_with(",)") || text.find(", ") != std::string_view::npos);
  return (text.front() == '[' && text.back() == ']') || (text.front() == '{' && text.back() == '}');
}

/// `text` is in brackets. Lists within the list are flattened.
void split_bracketed(std::string_view text, std::vector<std::string_view>& items);

void split_at(std::string_view text, std::string_view separator,
              std::vector<std::string_view>& items);

}  // namespace tugline
