#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>

/// A forked child has its parent's memory and descriptors, but only the thread that forked.
namespace tugline {

/// Returns a positive number that is one higher in a forked child than in its parent. Unlike a pid,
/// it is never reused by a descendant.
int fork_generation();

/// Remembers which process created it.
class OwningProcess {
 public:
  /// False in a forked child.
  bool is_current() const { return generation_ == fork_generation(); }

 private:
  int generation_ = fork_generation();
};

/// Makes forked children close their copy of a socket, which would keep its port in use and hide
/// this process's death from the peer. This applies until the socket is closed, by whichever owner.
void close_on_fork(int socket);

/// A mutex that is free in a forked child, whichever of the parent's threads held it.
template <class Mutex = std::mutex>
class ForkSafeMutex {
 public:
  void lock() {
    renew_after_fork();
    mutex_.lock();
  }
  void unlock() { mutex_.unlock(); }

 private:
  void renew_after_fork() {
    const int now = fork_generation();
    // The negative number tells the child's other threads that one is renewing it.
    for (int seen = generation_; seen != now; seen = generation_) {
      if (seen == -now || !generation_.compare_exchange_strong(seen, -now)) {
        std::this_thread::yield();
        continue;
      }
      std::construct_at(&mutex_);
      generation_ = now;
    }
  }

  Mutex mutex_;
  std::atomic<int> generation_ = fork_generation();
};

}  // namespace tugline
