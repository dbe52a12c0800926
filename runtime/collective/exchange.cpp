#include "runtime/collective/exchange.h"

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

#include "runtime/base/error.h"

namespace tugline {
namespace {

// A peer that is copying finishes within this time, and sleeping and waking would take as long.
constexpr std::chrono::microseconds kBusyWait{20};
// This matches how long a compute thread spins on its links.
constexpr std::chrono::microseconds kYieldingWait{5000};

static_assert(sizeof(CallHeader) == 16, "docs/wire.md has its format");

std::string describe_call(const CallHeader& header) {
  constexpr std::array kCalls{"an all-reduce", "an all-gather", "an all-to-all",
                              "a broadcast",   "a send",        "a reduce-scatter"};
  const size_t index = header.call - 1;
  if (index >= kCalls.size() || header.dtype < 0 || header.dtype >= c10::NumScalarTypes)
    return "an unknown call";
  return cat(kCalls.at(index), " of ", header.bytes, " bytes of ",
             static_cast<c10::ScalarType>(header.dtype));
}

}  // namespace

Exchange::Exchange(Channels channels, bool spins) : spins_(spins) {
  peers_.reserve(channels.size());
  for (std::shared_ptr<Channel>& channel : channels) peers_.push_back({std::move(channel)});
}

Exchange::Peer& Exchange::peer_at(int index) {
  Peer& peer = peers_.at(index);
  TUGLINE_CHECK(peer.channel != nullptr, "a rank has a message for itself");
  return peer;
}

void Exchange::send(int peer, const CallHeader& header, std::span<const std::byte> bytes) {
  peer_at(peer).out = {header, sizeof header, bytes};
}

void Exchange::receive(int peer, const CallHeader& header, std::span<std::byte> space) {
  peer_at(peer).expected = header;
  peer_at(peer).in = {{}, sizeof header, space};
}

void Exchange::send_more(int peer, std::span<const std::byte> bytes) {
  peer_at(peer).out.append(bytes);
}

void Exchange::receive_more(int peer, std::span<std::byte> space) {
  peer_at(peer).in.append(space);
}

bool Exchange::Peer::write_some() {
  if (!out.is_open()) return false;
  const size_t count = channel->write(out.rest_of_header(), out.body);
  out.advance(count);
  return count > 0;
}

bool Exchange::Peer::read_some() {
  if (!in.is_open()) return false;
  const size_t count = channel->read(in.rest_of_header(), in.body);
  in.advance(count);
  if (in.header_left == 0 && in.header != expected) {
    throw Error(pb::Failure::INTERNAL, "rank ", channel->peer(), " is at ",
                describe_call(in.header), ", and this rank at ", describe_call(expected));
  }
  return count > 0;
}

void Exchange::run(bool until_sent) {
  using Clock = std::chrono::steady_clock;
  auto stalled_since = Clock::time_point::max();
  while (true) {
    if (is_interrupted_) throw Error(pb::Failure::CANCELLED, "the group was interrupted");
    bool has_moved = false;
    bool is_done = true;
    for (Peer& peer : peers_) has_moved |= peer.write_some();
    for (Peer& peer : peers_) {
      has_moved |= peer.read_some();
      is_done &= !peer.in.is_open() && !(until_sent && peer.out.is_open());
    }
    if (is_done) return;
    if (has_moved) {
      stalled_since = Clock::time_point::max();
      continue;
    }
    const Clock::time_point now = Clock::now();
    stalled_since = std::min(stalled_since, now);
    if (now - stalled_since > (spins_ ? kYieldingWait : kBusyWait)) {
      sleep();
    } else if (spins_) {
      // A thread that shares its core must not yield: that would cost it a whole time slice.
      std::this_thread::yield();
    }
  }
}

void Exchange::sleep() {
  std::vector<Channel*> channels;
  std::vector<pollfd> polled;
  bool is_ready = false;
  for (const Peer& peer : peers_) {
    if (!peer.in.is_open() && !peer.out.is_open()) continue;
    const auto wanted = peer.channel->prepare_to_sleep(peer.in.is_open(), peer.out.is_open());
    is_ready = !wanted;
    if (is_ready) break;
    channels.push_back(peer.channel.get());
    polled.push_back(*wanted);
  }
  // There is no timeout, since a peer may be in a long kernel. Heartbeats detect a lost peer, and
  // that interrupts the wait.
  if (!is_ready) {
    check_system_call(poll(polled.data(), polled.size(), -1) >= 0 || errno == EINTR,
                      "wait for the other ranks");
  }
  for (size_t i = 0; i < channels.size(); ++i) channels[i]->wake_up(polled[i]);
}

void Exchange::interrupt() {
  is_interrupted_ = true;
  for (const Peer& peer : peers_) {
    if (peer.channel) peer.channel->shut_down();
  }
}

}  // namespace tugline
