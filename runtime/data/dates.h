#pragma once

#include <string>
#include <string_view>

#include "runtime/data/cells.h"

namespace tugline {

/// Rewrites a date, a time of day or both in `iso`, as 2024-03-01, 09:30:00 or
/// 2024-03-01 09:30:00.25. A zone is converted to UTC, and midnight is the date alone.
/// Returns false for other text.
bool to_iso_date(std::string_view text, Notation& notation, std::string& iso);

}  // namespace tugline
