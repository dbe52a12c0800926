#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/data/cells.h"

/// How a value becomes a key. Trained models hold these keys and name their rule, so neither the
/// hash nor a rule may ever change. docs/data.md lists what each rule unifies.
namespace tugline {

enum class KeyRule : uint8_t {
  /// Unifies only 7.0 with 7, and True with true. Models up to format version 3 use it.
  kLiteral,
  /// Also unifies the spellings of a date or a time. It is for a slot in which 007 and 7 differ.
  kVerbatim,
  /// Also unifies the spellings of a number, of a boolean and of a missing value.
  kByValue,
};

/// Returns the normal form of `text`, which may be stored in `buffer`, or empty for a missing
/// value. Throws for a long id that a spreadsheet has rounded, such as 1.23457E+17.
std::string_view canonical(std::string_view text, KeyRule rule, Notation& notation,
                           std::string& buffer);

/// The form in which labels are compared: +1.0 is 1, and Yes is yes.
std::string_view canonical_label(std::string_view text, std::string& buffer);

uint64_t seed_of_slot(std::string_view name);

/// `value` must be in its normal form.
uint64_t key_of(uint64_t slot_seed, std::string_view value);

using NumberText = std::array<char, 40>;

/// The canonical text of a number that was stored as a float, in `buffer`; empty for NaN.
/// Throws if it is too large to tell whole numbers apart.
std::string_view text_of(double number, bool is_single, NumberText& buffer);

}  // namespace tugline
