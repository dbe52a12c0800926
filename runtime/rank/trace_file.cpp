#include "runtime/rank/trace_file.h"

#include <google/protobuf/util/json_util.h>
#include <google/protobuf/wrappers.pb.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <iomanip>

#include "runtime/base/error.h"
#include "runtime/base/tracer.h"

namespace tugline {
namespace {

constexpr int kComputeTrack = 1;

std::string json_string(const std::string& text) {
  google::protobuf::StringValue value;
  value.set_value(text);
  std::string json;
  return google::protobuf::util::MessageToJsonString(value, &json).ok() ? json : "\"?\"";
}

}  // namespace

TraceFile::TraceFile(std::string path, const std::vector<pb::Join>& nodes)
    : path_(std::move(path)), file_(path_), origin_ns_(Tracer::now_ns()) {
  if (!file_) {
    throw Error(pb::Failure::CONFIG, "cannot write the trace to ", path_, ": ",
                std::strerror(errno));
  }
  file_ << std::fixed << std::setprecision(3) << R"({"displayTimeUnit":"ms","traceEvents":[)";
  for (int rank = 0; rank < std::ssize(nodes); ++rank) {
    name("process_name", rank, kComputeTrack, cat("rank ", rank));
    name("thread_name", rank, kComputeTrack, "compute");
  }
}

TraceFile::~TraceFile() {
  if (file_.is_open()) file_ << "\n]}\n";
}

void TraceFile::close() {
  file_ << "\n]}\n";
  file_.close();
  if (!file_) throw Error(pb::Failure::CONFIG, "could not write all of the trace to ", path_);
}

void TraceFile::forget_lost_messages() {
  for (auto& [ends, edge] : edges_) edge.sent = edge.received = std::max(edge.sent, edge.received);
}

void TraceFile::add(const std::vector<pb::CommandResult>& results) {
  for (const pb::CommandResult& result : results) {
    for (const pb::TraceEvent& event : result.events()) add(result.rank(), event);
  }
}

void TraceFile::add(int rank, const pb::TraceEvent& event) {
  const bool is_send = event.kind() == pb::TraceEvent::SEND;
  const bool is_transfer = is_send || event.kind() == pb::TraceEvent::RECEIVE;
  const bool is_wait = event.kind() == pb::TraceEvent::WAIT;
  const bool is_bucket = event.kind() == pb::TraceEvent::REDUCE;
  std::string title = event.task();
  if (is_transfer) title = cat(is_send ? "send to " : "receive from ", event.peer());
  if (is_wait) title = "wait for a credit from " + event.peer();
  const char* category = is_transfer ? "transfer" : (is_wait ? "wait" : "task");

  int track = is_wait ? side_track(rank, event.task() + " waits") : kComputeTrack;
  if (is_bucket) {
    category = "reduce";
    track = side_track(rank, "replicas");
  }
  const double begin = microseconds(event.begin_ns());
  begin_event("X", rank, track, title)
      << R"(,"cat":")" << category << R"(","ts":)" << begin << R"(,"dur":)"
      << microseconds(event.end_ns()) - begin << R"(,"args":{"task":)" << json_string(event.task())
      << R"(,"micro_batch":)" << event.scope();
  if (is_transfer || is_bucket) file_ << R"(,"bytes":)" << event.bytes();
  file_ << "}}";
  if (!is_transfer) return;

  const auto ends =
      is_send ? std::pair(event.task(), event.peer()) : std::pair(event.peer(), event.task());
  Edge& edge = edges_.try_emplace(ends, Edge{static_cast<int>(edges_.size())}).first->second;
  const int64_t id = (int64_t{edge.index} << 32) + ++(is_send ? edge.sent : edge.received);
  begin_event(is_send ? "s" : "f", rank, track, "tensors")
      << R"(,"cat":"flow","bp":"e","ts":)" << begin << R"(,"id":)" << id << "}";
}

int TraceFile::side_track(int rank, const std::string& title) {
  const int next = kComputeTrack + 1 + static_cast<int>(side_tracks_.size());
  const auto [entry, is_new] = side_tracks_.try_emplace({rank, title}, next);
  if (is_new) name("thread_name", rank, next, title);
  return entry->second;
}

void TraceFile::name(const char* what, int rank, int track, const std::string& text) {
  begin_event("M", rank, track, what) << R"(,"args":{"name":)" << json_string(text) << "}}";
}

std::ostream& TraceFile::begin_event(const char* phase, int rank, int track,
                                     const std::string& name) {
  // Perfetto takes process 0 for the idle task, and wants each thread's number to be its own.
  constexpr int kRankStride = 1 << 16;
  const int process = (rank + 1) * kRankStride;
  return file_ << (std::exchange(is_empty_, false) ? "\n" : ",\n") << R"({"ph":")" << phase
               << R"(","pid":)" << process << R"(,"tid":)" << process + track << R"(,"name":)"
               << json_string(name);
}

double TraceFile::microseconds(int64_t ns) const {
  constexpr double kNanosecondsEach = 1000;
  return static_cast<double>(ns - origin_ns_) / kNanosecondsEach;
}

}  // namespace tugline
