#pragma once

#include <functional>
#include <string>

/// Lets a process that is all ours, such as a node, say why it dies.
namespace tugline::crash_handler {

/// From now on, what is written to standard error also goes into the flight recorder, and a fatal
/// signal or a call of `exit` first waits a moment for that, and for the `Messenger`.
void listen();
bool is_listening();

/// Returns when all that was written to standard error has been passed on. Call it before `_Exit`.
void flush();

/// Such as "was killed by SIGSEGV", once the process is dying. Empty until then.
std::string ending();

/// Such as "was killed by SIGSEGV" or "exited with status 3", for a status as `waitpid` gives it.
std::string describe_ending(int wait_status);

/// While it lives, a death calls `wake` on an ordinary thread and waits for `delivered`.
class Messenger {
 public:
  explicit Messenger(std::function<void()> wake);
  Messenger(const Messenger&) = delete;
  Messenger& operator=(const Messenger&) = delete;
  ~Messenger();
};
void delivered();

}  // namespace tugline::crash_handler
