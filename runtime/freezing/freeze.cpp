#include "runtime/freezing/freeze.h"

namespace tugline {

void freeze(std::vector<pb::RankProgram>& /*programs*/, State& /*state*/) {}

}  // namespace tugline
