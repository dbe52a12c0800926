#pragma once

#include <c10/core/Device.h>

#include <set>

#include "messages/task.pb.h"

namespace tugline {

/// Makes a program fit this rank's GPU: it makes its tensors there, calls no operator that only the
/// CPU has if there is a portable one, and steps all parameters of a group at once.
///
/// Returns the constants, feeds and state that must stay on the host, because only the host reads
/// them. Sizes and the arithmetic on them stay there by themselves.
std::set<int> retarget(pb::RankProgram& program, c10::Device device);

}  // namespace tugline
