#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "runtime/data/cells.h"

/// Parses numbers as programs and spreadsheets write them. Each call adds evidence to `Notation`.
namespace tugline {

/// Rewrites a number such as +1.234,50 into `plain`, as 1234.50. Returns false for other text.
bool to_plain_number(std::string_view text, Notation& notation, std::string& plain);

/// Records the evidence that an integer without separators gives.
void note_whole_number(std::string_view digits, Notation& notation);

/// Parses with `std::from_chars`, which must consume the whole text.
std::optional<double> plain_number_in(std::string_view text);

/// Also accepts an amount of money, a percentage or a boolean. Returns NaN for a missing value.
std::optional<double> number_in(std::string_view text, Notation& notation);

/// Like `number_in`, with `missing` as further words for a missing value. Throws for other text.
double number_of(std::string_view text, Notation& notation,
                 std::span<const std::string> missing = {});

}  // namespace tugline
