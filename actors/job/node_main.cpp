// The program of every rank that has no caller of its own. It needs libtorch, and Python only for
// ops that are written in it.

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "actors/job/job_client.h"
#include "runtime/base/crash_handler.h"
#include "runtime/base/error.h"
#include "runtime/base/flight_recorder.h"
#include "runtime/base/log.h"
#include "runtime/exec/embedded_python.h"
#include "runtime/rank/child_process.h"
#include "runtime/rank/termination.h"

namespace tugline {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

constexpr const char* kUsage =
    R"(usage: tugline-node --join HOST:PORT [--advertise HOST[:PORT]] [--tls 0|1] [--join-timeout SECONDS]
                    [--launcher-rank N] [--local-rank N] [--parent PID]
                    [--torch VERSION] [--python PATH] [--libpython PATH]
`tugline node` and tugline.Pipeline start this program.
)";

using Flags = std::map<std::string, std::string>;

/// Empty if the arguments are not as the usage says.
Flags parse(const std::vector<std::string>& arguments) {
  const std::set<std::string> known{"--join",          "--advertise",  "--tls",    "--join-timeout",
                                    "--launcher-rank", "--local-rank", "--parent", "--torch",
                                    "--python",        "--libpython"};
  Flags flags;
  for (size_t i = 0; i < arguments.size(); i += 2) {
    if (!known.contains(arguments[i]) || i + 1 == arguments.size()) return {};
    flags[arguments[i]] = arguments[i + 1];
  }
  return flags;
}

void serve(Flags flags) {
  auto number = [&](const char* flag) {
    return flags.contains(flag) ? std::optional(std::stoi(flags.at(flag))) : std::nullopt;
  };
  const std::optional<int> parent = number("--parent");
  if (parent && !die_with_parent(*parent)) return;
  if (parent) flight_recorder::attach_file(FileDescriptor(kFlightRecorderDescriptor));
  crash_handler::listen();
  if (flags.contains("--python")) prefer_python(flags.at("--python"), flags["--libpython"]);
  JobOptions options{.address = flags.at("--join"),
                     .tls = number("--tls") == 1,
                     .torch_version = flags["--torch"]};
  if (flags.contains("--join-timeout")) {
    options.join_timeout = std::chrono::duration<double>(std::stod(flags.at("--join-timeout")));
  }
  const JoinOptions join{.launcher_rank = number("--launcher-rank"),
                         .local_rank = number("--local-rank"),
                         .advertise = flags["--advertise"],
                         .is_child = parent.has_value()};
  try {
    // A launcher starts its tasks once, and rank 0's script may open one job after another.
    while (JobClient(join, options).serve() || (join.launcher_rank && !is_terminating())) {
    }
  } catch (const Dismissed&) {
    return;
  }
}

int status_of(const Flags& flags) {
  if (!flags.contains("--join")) {
    std::cerr << kUsage;
    return kBadInput;
  }
  try {
    serve(flags);
    return 0;
  } catch (const std::exception& error) {
    // Rank 0 tells the user of a job that it has started.
    if (flags.contains("--parent") && to_failure(error).fatal()) {
      log::line(log::Level::kInfo, log::kNoRank, "node", "stops: ", brief_message(error));
    } else {
      std::cerr << cat("tugline node: ", brief_message(error), "\n");
    }
    return to_failure(error).kind() == pb::Failure::CONFIG ? kBadInput : kFailed;
  }
}

}  // namespace
}  // namespace tugline

int main(int argc, char** argv) {
  const int status = tugline::status_of(tugline::parse({argv + 1, argv + argc}));
  std::fflush(nullptr);
  tugline::crash_handler::flush();
  // If an op has started Python, the destructors of static objects would call into it.
  std::_Exit(status);
}
