#pragma once

#include <functional>
#include <memory>

#include "runtime/rpc/post.h"

namespace tugline {

/// Gives the rank's live tensors of those names.
using StateReader = std::function<BundlePtr(const pb::StateNames&)>;

/// The resident that holds a copy of a rank's state, so that it can be read while steps go on.
/// Its letters are `pb::Command`s: `store` copies that state, between runs, and `fetch` reads the
/// copy. What was fetched is good until the next `store`.
std::unique_ptr<Resident> make_snapshot_keeper(StateReader read);

}  // namespace tugline
