#pragma once

#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "messages/cluster.pb.h"

namespace tugline {

/// Writes the events of all ranks as one timeline, in the JSON of Chrome's trace viewer, which
/// Perfetto opens. A rank is a process, with a track for its compute thread and one for each task
/// that has waited for a credit, and one for its buckets. An arrow joins the two ends of each
/// transfer.
class TraceFile {
 public:
  /// Throws a CONFIG error if it cannot write there.
  TraceFile(std::string path, const std::vector<pb::Join>& nodes);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  /// Edge messages that a failed run has left in flight will never arrive.
  void forget_lost_messages();
  /// Adds the results of one round.
  void add(const std::vector<pb::CommandResult>& results);
  /// Throws if anything could not be written.
  void close();

 private:
  void add(int rank, const pb::TraceEvent& event);
  int side_track(int rank, const std::string& title);
  void name(const char* what, int rank, int track, const std::string& text);
  std::ostream& begin_event(const char* phase, int rank, int track, const std::string& name);
  double microseconds(int64_t ns) const;

  std::string path_;
  std::ofstream file_;
  int64_t origin_ns_;
  bool is_empty_ = true;
  std::map<std::pair<int, std::string>, int> side_tracks_;
  /// The n-th message that is sent on an edge is the n-th to arrive. By the edge's two tasks.
  struct Edge {
    int index;
    int64_t sent = 0;
    int64_t received = 0;
  };
  std::map<std::pair<std::string, std::string>, Edge> edges_;
};

}  // namespace tugline
