#include "tests/simulated_gpu/peers.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <thread>

#include "runtime/base/error.h"

namespace tugline::simulated {
namespace {

constexpr std::array kCallNames{"send or receive", "all_reduce", "all_gather", "all_to_all",
                                "broadcast"};

struct Greeting {
  Peers::Call call;
  uint64_t bytes_out;
  uint64_t bytes_in;
};

std::string describe(const Greeting& greeting) {
  return cat(kCallNames.at(greeting.call), " with ", greeting.bytes_out, " bytes out and ",
             greeting.bytes_in, " in");
}

/// A socket that is bound or connected to an abstract name, or none if that has failed.
FileDescriptor socket_at(const std::string& name, decltype(&::connect) attach) {
  FileDescriptor made(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  check_system_call(made.get() >= 0, "make a socket");
  sockaddr_un address{AF_UNIX, {}};
  name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  if (attach(made.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0) return {};
  return made;
}

void check_progress(ssize_t moved) {
  if (moved > 0 || (moved < 0 && (errno == EAGAIN || errno == EINTR))) return;
  throw Error(pb::Failure::NODE, "simulated NCCL: a peer has gone");
}

}  // namespace

Peers::Peers(std::string id, int rank, int size, int gpu)
    : id_(std::move(id)),
      rank_(rank),
      claim_on_gpu_(socket_at(cat(id_, "/gpu/", gpu), ::bind)),
      listener_(socket_at(cat(id_, "/rank/", rank), ::bind)),
      sockets_(size) {
  TUGLINE_CHECK(rank >= 0 && rank < size && listener_.get() >= 0, "rank ", rank, " of ", size,
                " is taken or impossible");
  if (claim_on_gpu_.get() < 0)
    throw Error(pb::Failure::CONFIG, "simulated NCCL: two ranks of a group have GPU ", gpu);
  check_system_call(listen(listener_.get(), size) == 0, "listen");
}

void Peers::check_not_interrupted() const {
  if (is_interrupted_) throw Error(pb::Failure::CANCELLED, "simulated NCCL: interrupted");
}

void Peers::await(int socket, short event) const {
  pollfd waiting{socket, event, 0};
  do {
    check_not_interrupted();
  } while (poll(&waiting, 1, /*timeout=*/20) <= 0);
}

void Peers::write_all(int socket, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    await(socket, POLLOUT);
    const ssize_t moved = ::send(socket, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    check_progress(moved);
    bytes = bytes.subspan(std::max<ssize_t>(moved, 0));
  }
}

void Peers::read_all(int socket, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    await(socket, POLLIN);
    const ssize_t moved = recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
    check_progress(moved);
    bytes = bytes.subspan(std::max<ssize_t>(moved, 0));
  }
}

int Peers::socket_to(int peer) {
  TUGLINE_CHECK(peer >= 0 && peer < std::ssize(sockets_) && peer != rank_, "rank ", rank_, " of ",
                sockets_.size(), " has no peer ", peer);
  while (sockets_[peer].get() < 0) {
    check_not_interrupted();
    if (peer > rank_) {
      await(listener_.get(), POLLIN);
      FileDescriptor caller(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      check_system_call(caller.get() >= 0, "accept");
      int its_rank = 0;
      read_all(caller.get(), std::as_writable_bytes(std::span(&its_rank, 1)));
      sockets_.at(its_rank) = std::move(caller);
    } else if (FileDescriptor made = socket_at(cat(id_, "/rank/", peer), ::connect);
               made.get() >= 0) {
      write_all(made.get(), std::as_bytes(std::span(&rank_, 1)));
      sockets_[peer] = std::move(made);
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  return sockets_[peer].get();
}

void Peers::exchange(int peer, Call call, std::span<const std::byte> out, std::span<std::byte> in) {
  const int socket = socket_to(peer);
  const Greeting ours{call, out.size(), in.size()};
  Greeting theirs{};
  write_all(socket, std::as_bytes(std::span(&ours, 1)));
  read_all(socket, std::as_writable_bytes(std::span(&theirs, 1)));
  TUGLINE_CHECK(
      theirs.call == call && theirs.bytes_in == out.size() && theirs.bytes_out == in.size(),
      "NCCL would hang or garble: rank ", rank_, "'s ", describe(ours), " meets rank ", peer, "'s ",
      describe(theirs));
  if (rank_ < peer) write_all(socket, out);
  read_all(socket, in);
  if (rank_ > peer) write_all(socket, out);
}

}  // namespace tugline::simulated
