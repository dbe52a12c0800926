#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "runtime/data/cells.h"

/// Numbers as programs and spreadsheets write them. Each reading adds its signs to the `Notation`.
namespace tugline {

/// Rewrites one such as +1.234,50 in `plain`, as 1234.50. Returns false for other text.
bool to_plain_number(std::string_view text, Notation& notation, std::string& plain);

/// Notes what a whole number of so many digits, without marks, shows.
void note_whole_number(std::string_view digits, Notation& notation);

/// As C++ reads it, if it reads all of it.
std::optional<double> plain_number_in(std::string_view text);

/// Also an amount of money, a percentage or a boolean. NaN for the spellings of a missing value.
std::optional<double> number_in(std::string_view text, Notation& notation);

/// The same, with `missing` as more such spellings. Throws for any other text.
double number_of(std::string_view text, Notation& notation,
                 std::span<const std::string> missing = {});

}  // namespace tugline
