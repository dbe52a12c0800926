// Whatever the bytes, the text parsers give well-formed examples, account for every line, and read
// a line the same alone as among others.

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/data/text_formats.h"
#include "tests/fuzz/target.h"

namespace tugline::fuzz::text {
namespace {

using Parser = ParsedRows (*)(std::string_view, const RowRules&);

const RowRules& rules() {
  static const RowRules all{.columns = {{.name = "y", .is_label = true},
                                        {.name = "item", .slot = 1},
                                        {.name = "1", .slot = 0, .separator = "||"},
                                        {.name = "2", .dense_width = 2},
                                        {.name = "3", .is_weight = true},
                                        {.name = "4"}},
                            .kept = {5, 1},
                            .positive = {"1"},
                            .negative = {"0"},
                            .missing = {"unknown"},
                            .zero_is_padding = true};
  return all;
}

ParsedRows parse_checked(Parser parse, std::string_view text) {
  // Of the exact size, so that ASan sees one byte too many.
  const std::vector<char> bytes(text.begin(), text.end());
  ParsedRows parsed = parse({bytes.data(), bytes.size()}, rules());
  const Examples& examples = parsed.examples;
  const size_t rows = examples.rows();
  TUGLINE_CHECK(examples.weights.size() == rows && examples.ids.size() == rows &&
                    examples.dense.size() == 2 * rows && examples.offsets.size() == 2 * rows + 1,
                "the examples have the wrong sizes");
  TUGLINE_CHECK(
      std::ranges::is_sorted(examples.offsets) && examples.offsets.back() == examples.keys.size(),
      "the offsets do not fit the keys");
  for (const float value : examples.dense) TUGLINE_CHECK(!std::isinf(value), "an infinite value");
  for (const float weight : examples.weights) TUGLINE_CHECK(weight >= 0, "a weight of ", weight);
  TUGLINE_CHECK(parsed.first_fault.has_value() == (parsed.bad_rows > 0), "a fault has no cause");
  return parsed;
}

bool accepts(Parser parse, std::string_view text) {
  const ParsedRows whole = parse_checked(parse, text);
  std::vector<uint64_t> keys;
  size_t rows = 0;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (trimmed(line).empty() || trimmed(line).starts_with('#')) continue;
    ++rows;
    const std::vector<uint64_t> more = parse_checked(parse, line).examples.keys;
    keys.insert(keys.end(), more.begin(), more.end());
  }
  TUGLINE_CHECK(whole.examples.rows() + whole.bad_rows == rows, "a line was lost");
  TUGLINE_CHECK(whole.examples.keys == keys, "one line changed another");
  return whole.examples.rows() > 0;
}

std::vector<std::string> seeds() {
  return {
      "+1 qid:3 1:7||8 2:0.5 2:NA 3:1 4:x 17:1 18:2.5 # note\n0 3:2 9:1\n",
      "1 1 3 70 0 18446744073709551615 1 5 2 0,5 -1e3 1 2 1 id\n1 0 1 7 1 0 2 1 2 1 0 1 a\n",
      "y:1 item:7.0 item:TRUE 1:a||b 2:0.5 2:nan 3:1 4:x\r\n\n3:+2 other:1 item:1E+09 y:0",
      "y:1 3:$1,234.50 2:[1.5,(2)] item:2024-03-01T9:30:00.50+01:00 item:['a',007] 1:1-Mar-24\n",
      "1 item:13/01/2024:1 2:0:1.234,5 2:1:5% 1:7:0 3:0:1 9:1:1\n"};
}

bool run(std::string_view input) {
  // More lines find nothing new, and under ASan each bad one is slow to throw.
  if (std::ranges::count(input, '\n') > 3) return false;
  bool is_accepted = false;
  for (const Parser parse : {parse_libsvm, parse_libffm, parse_multislot, parse_slots})
    is_accepted |= accepts(parse, input);
  return is_accepted;
}

const Registration registration({"text", 3'000, seeds, run});

}  // namespace
}  // namespace tugline::fuzz::text
