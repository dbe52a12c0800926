#pragma once

#include "messages/program.pb.h"

namespace tugline {

/// Whether the program reads the bits of a 16-bit number, and so cannot compute in float32.
bool reinterprets_halves(const pb::Program& program);

/// Makes all 16-bit variables of a forward pass float32, its weights too. The first `kept_feeds`
/// feeds and `kept_fetches` fetches keep their dtypes, by casts.
void widen_program(pb::Program& program, int kept_feeds, int kept_fetches);

}  // namespace tugline
