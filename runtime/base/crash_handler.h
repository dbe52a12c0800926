#pragma once

#include <functional>
#include <string>

/// Lets a process that tugline owns, such as a node, report why it dies.
namespace tugline::crash_handler {

/// Installs the handler. Standard error is then copied into the flight recorder, and a fatal signal
/// or a call of `exit` waits briefly for that copy and for the `Reporter`.
void listen();
bool is_listening();

/// Returns once everything written to standard error has been forwarded. Call it before `_Exit`.
void flush();

/// Returns the cause, such as "was killed by SIGSEGV", once the process is dying. Empty until then.
std::string exit_cause();

/// Describes a `waitpid` status, as in "was killed by SIGSEGV" or "exited with status 3".
std::string describe_wait_status(int wait_status);

/// While this object exists, a dying process calls `wake` on an ordinary thread, and then waits
/// briefly for a call of `report_delivered`.
class Reporter {
 public:
  explicit Reporter(std::function<void()> wake);
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  ~Reporter();
};
void report_delivered();

}  // namespace tugline::crash_handler
