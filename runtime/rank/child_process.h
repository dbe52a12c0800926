#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/file_descriptor.h"

namespace tugline {

/// Where a `ChildProcess` finds the file for its flight recorder.
inline constexpr int kFlightRecorderDescriptor = 3;

/// A process in a session of its own, out of reach of the terminal's Ctrl-C. It inherits only
/// standard output and error, and its flight recorder. Destruction kills and reaps it.
class ChildProcess {
 public:
  /// `settings` are "NAME=value" entries that override the inherited environment.
  ChildProcess(std::vector<std::string> command, std::vector<std::string> settings);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  pid_t pid() const { return pid_; }

  /// Returns how it exited, such as "was killed by SIGKILL"; none if it is stopped, or still runs
  /// after `timeout`.
  std::optional<std::string> exit_cause(std::chrono::milliseconds timeout = {});
  /// Whether it has used any CPU time since the last call. A stopped or frozen one has not.
  bool has_run();
  /// Returns the contents of its flight recorder.
  std::string flight_record() const;

 private:
  void reap(int flags);

  FileDescriptor flight_recorder_;
  pid_t pid_ = -1;
  std::chrono::nanoseconds cpu_time_{};
  std::optional<std::string> exit_cause_;
};

/// Has the kernel kill this process when the thread that started it ends.
/// Returns false if `parent` is already gone.
bool die_with_parent(pid_t parent);

}  // namespace tugline
