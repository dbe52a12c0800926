#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "messages/fleet.pb.h"
#include "runtime/ir/ops.h"

namespace tugline {

/// The programs of a graph's tasks, on one table of variables. Variables of the same name are one.
class JoinedPrograms {
 public:
  /// Throws a CONFIG error if two programs give one name different dtypes or sizes.
  explicit JoinedPrograms(const std::vector<pb::CarrierSpec>& specs);

  const Variables& variables() const { return variables_; }
  /// The bodies by task id. They have ops and conditions, and no channels yet.
  const std::map<int64_t, pb::Body>& bodies() const { return bodies_; }
  const pb::Extensions& extensions() const { return extensions_; }
  uint64_t seed() const { return seed_; }

  /// Returns nothing for a name that no program has, or that is anonymous in several.
  std::optional<int> find(const std::string& name) const;
  /// Whether only the parts of one program name the variable.
  bool has_one_origin(int variable) const { return origins_[variable].has_value(); }

 private:
  void add(const pb::Program& program, pb::Body& body);
  int join(const pb::Program& program, int index);
  void number_random_ops(Ops& ops, uint64_t origin);
  void add_condition(const pb::TaskSpec& spec);

  Variables variables_;
  std::vector<std::optional<uint64_t>> origins_;
  /// The index of each (origin, name). The origin is 0 unless the name is anonymous.
  std::map<std::pair<uint64_t, std::string>, int> indices_;
  std::map<int64_t, pb::Body> bodies_;
  pb::Extensions extensions_;
  uint64_t seed_ = 0;
  /// How often each (origin, ordinal) has been seen, and the number of each (origin, count).
  std::map<std::pair<uint64_t, int>, int> random_ops_;
  std::map<std::pair<uint64_t, int>, int> random_copies_;
};

}  // namespace tugline
