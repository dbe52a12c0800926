#pragma once

#include <span>

#include "messages/batch.pb.h"

namespace tugline {

/// Sets the member's token, and its log-probabilities if it wants them. They depend only on the
/// logits and on the member's `sampling`, `history` and `index`. Throws if they cannot be chosen.
void choose_token(std::span<const float> logits, pb::BatchMember& member);

}  // namespace tugline
