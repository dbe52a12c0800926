#include "runtime/data/lists.h"

#include <algorithm>

#include "runtime/data/cells.h"

namespace tugline {

void split_bracketed(std::string_view text, std::vector<std::string_view>& items) {
  items.clear();
  text = text.substr(1, text.size() - 2);
  const bool has_commas = text.find(',') != std::string_view::npos;
  const auto ends_item = [&](char character) {
    return std::string_view(",[]{}").find(character) != std::string_view::npos ||
           (!has_commas && is_blank(character));
  };
  while (!text.empty()) {
    if (ends_item(text[0]) || is_blank(text[0])) {
      text.remove_prefix(1);
      continue;
    }
    const bool is_quoted = text[0] == '\'' || text[0] == '"';
    const size_t closing = is_quoted ? text.find(text[0], 1) : std::string_view::npos;
    if (closing != std::string_view::npos) {
      items.push_back(trimmed(text.substr(1, closing - 1)));
      text.remove_prefix(closing + 1);
    } else {
      const size_t length = std::ranges::find_if(text, ends_item) - text.begin();
      items.push_back(trimmed(text.substr(0, length)));
      text.remove_prefix(length);
    }
  }
}

void split_at(std::string_view text, std::string_view separator,
              std::vector<std::string_view>& items) {
  items.clear();
  if (text.empty()) return;
  for (size_t end = 0; end != std::string_view::npos;) {
    end = text.find(separator);
    if (end != 0 || separator != " ") items.push_back(trimmed(text.substr(0, end)));
    if (end != std::string_view::npos) text.remove_prefix(end + separator.size());
  }
}

}  // namespace tugline
