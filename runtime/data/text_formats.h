#pragma once

#include <string_view>

#include "runtime/data/row_builder.h"

/// Parsers for the formats of one example a line. Each takes whole lines that end in "\n" (the last
/// need not), skips lines that are empty or begin with "#", and accepts any bytes.
namespace tugline {

/// Counts the lines that end in "\n", several times as fast as Python's bytes.count.
size_t count_lines(std::string_view text);

/// `label index:value ...`. The first column is the label, and the second takes the keys of the
/// indices that have no column of their own.
ParsedRows parse_libsvm(std::string_view text, const RowRules& rules);

/// `label field:index:value ...`. The first column is the label. Fields without a column are
/// ignored, and the first makes a warning.
ParsedRows parse_libffm(std::string_view text, const RowRules& rules);

/// For each column in turn, a count and that many values.
ParsedRows parse_multislot(std::string_view text, const RowRules& rules);

/// `slot:value ...`. Slots without a column are ignored, and the first makes a warning.
ParsedRows parse_slots(std::string_view text, const RowRules& rules);

}  // namespace tugline
