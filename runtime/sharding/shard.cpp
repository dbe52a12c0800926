#include "runtime/sharding/shard.h"

namespace tugline {

ShardedProgram shard(const pb::Program& program, int /*degree*/, int /*rank*/, int /*cache_size*/) {
  return {program, {}, {}};
}

}  // namespace tugline
