#pragma once

#include <memory>

#include "runtime/node/post.h"
#include "runtime/serving/desk.h"

/// Carries the calls of another rank's callers to rank 0's desk, where a clerk holds each ticket.
namespace tugline {

std::unique_ptr<Resident> make_desk_clerk(std::shared_ptr<Desk> desk);

class FarCounter final : public Counter {
 public:
  /// `post` must outlive it.
  FarCounter(Post& post, int rank, int ranks) : post_(post), next_clerk_(rank), ranks_(ranks) {}

  std::unique_ptr<Ticket> open(const pb::DeskRequest& request, ParcelPtr inputs) override;
  /// Tells the desk that no more calls will come.
  void depart();

 private:
  class FarTicket;

  int hire_clerk();
  std::future<Letter> ask(int clerk, const pb::DeskRequest& request, ParcelPtr inputs = nullptr);

  Post& post_;
  std::mutex mutex_;
  std::vector<int> idle_clerks_;
  int next_clerk_;
  int ranks_;
};

}  // namespace tugline
