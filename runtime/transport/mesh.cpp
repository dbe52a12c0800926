#include "runtime/transport/mesh.h"

#include <poll.h>
#include <sys/socket.h>

#include <boost/asio/local/stream_protocol.hpp>
#include <boost/endian/buffers.hpp>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <future>
#include <list>
#include <numeric>

#include "runtime/base/descriptor_limit.h"
#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/transport/identity.h"
#include "runtime/transport/memory_link.h"
#include "runtime/transport/tcp_link.h"

namespace tugline {
namespace {

namespace asio = boost::asio;

Endpoint abstract_endpoint(const std::string& address) {
  return asio::local::stream_protocol::endpoint('\0' + address);
}

/// A rank's number, with its outbox and doorbell as SCM_RIGHTS.
struct Offer {
  using Files = std::array<int, 2>;

  Offer() {
    message.msg_iov = &data;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
  }
  Offer(const Offer&) = delete;
  Offer& operator=(const Offer&) = delete;

  int32_t rank = 0;
  iovec data{&rank, sizeof rank};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Files))> control{};
  msghdr message{};
};

void send_offer(const FileDescriptor& socket, int rank, Offer::Files files) {
  Offer offer;
  offer.rank = rank;
  cmsghdr* rights = CMSG_FIRSTHDR(&offer.message);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof files);
  std::memcpy(CMSG_DATA(rights), files.data(), sizeof files);
  check_system_call(sendmsg(socket.get(), &offer.message, MSG_NOSIGNAL) == sizeof offer.rank,
                    "offer shared memory to a peer");
}

void await_peer(const FileDescriptor& socket, std::chrono::milliseconds handshake_timeout) {
  pollfd readable{socket.get(), POLLIN, 0};
  // Longer than the peer may wait for another.
  TEMP_FAILURE_RETRY(poll(&readable, 1, static_cast<int>(2 * handshake_timeout.count())));
}

/// Just past the job's timeout, so that the coordinator is the first to name a silent node.
std::chrono::milliseconds handshake_timeout(const pb::Connect& plan) {
  const std::chrono::duration<double> limit(plan.timeout_seconds() + 1);
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::min<std::chrono::duration<double>>(limit, kHandshakeTimeout));
}

/// Of two nodes, the one that is easier to reach is dialled.
std::vector<int> easiest_to_reach_first(const pb::Connect& plan) {
  std::vector<int> ranks(plan.nodes_size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) {
    const pb::Join& node = plan.nodes(rank);
    return std::pair(node.port() == 0, is_loopback(node.address()));
  });
  return ranks;
}

/// Turns connections into one rank's links.
class Linker {
 public:
  Linker(const pb::Connect& plan, const Doorbell& doorbell)
      : plan_(plan), doorbell_(doorbell), links_(plan.nodes_size()) {}

  void dial_peer(int peer, const Terms& terms) {
    const pb::Join& node = plan_.nodes(peer);
    const Address address{node.address(), static_cast<uint16_t>(node.port())};
    try {
      if (shares_memory(node, plan_.nodes(plan_.rank()))) {
        return swap_memory(dial(abstract_endpoint(node.link_address()), terms, timeout_).socket);
      }
      Connection connection = dial(address, terms, timeout_);
      const boost::endian::little_int32_buf_t rank(plan_.rank());
      check_system_call(
          ::send(connection.socket.get(), &rank, sizeof rank, MSG_NOSIGNAL) == sizeof rank,
          "greet a peer");
      add_tcp(peer, std::move(connection));
    } catch (const Error& error) {
      // The peer is not to blame for this rank's limits.
      if (with_descriptor_limit(error.what())) throw;
      throw Error(node_failure(peer, node,
                               cat("cannot be reached from rank ", plan_.rank(), " at ",
                                   address.text(), ": ", error.what())));
    }
  }

  void accept_peer(Connection connection) {
    if (connection.peer_ip.empty()) return swap_memory(connection.socket);
    await_peer(connection.socket, timeout_);
    boost::endian::little_int32_buf_t rank(-1);
    const ssize_t count = recv(connection.socket.get(), &rank, sizeof rank, MSG_DONTWAIT);
    if (count == sizeof rank && is_missing(rank.value()))
      return add_tcp(rank.value(), std::move(connection));
    log::line(log::Level::kWarning, plan_.rank(), "listener", "dropped a connection from ",
              connection.peer_ip, ": it is none of this rank's peers");
  }

  bool is_done() const { return std::count(links_.begin(), links_.end(), nullptr) == 1; }
  Links links() && { return std::move(links_); }

 private:
  bool is_missing(int peer) const {
    return peer >= 0 && peer < plan_.nodes_size() && peer != plan_.rank() && !links_[peer];
  }

  void add_tcp(int peer, Connection connection) {
    if (!network_) network_ = std::make_shared<NetworkThread>();
    connection.limit_silence(std::chrono::duration<double>(plan_.timeout_seconds()));
    links_.at(peer) = std::make_unique<TcpLink>(std::move(connection), network_, doorbell_);
  }

  void swap_memory(const FileDescriptor& socket) {
    FileDescriptor outbox = MemoryLink::make_outbox();
    send_offer(socket, plan_.rank(), {outbox.get(), doorbell_.file().get()});
    await_peer(socket, timeout_);
    Offer offer;
    const ssize_t received = recvmsg(socket.get(), &offer.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    // The kernel drops the files that it has no descriptors for.
    errno = EMFILE;
    check_system_call((offer.message.msg_flags & MSG_CTRUNC) == 0, "take a peer's shared memory");
    const cmsghdr* rights = CMSG_FIRSTHDR(&offer.message);
    Offer::Files files{};
    if (received != sizeof offer.rank || rights == nullptr ||
        rights->cmsg_len != CMSG_LEN(sizeof files)) {
      throw Error(pb::Failure::NODE, "a peer of rank ", plan_.rank(),
                  " did not hand over its shared memory");
    }
    std::memcpy(files.data(), CMSG_DATA(rights), sizeof files);
    auto link = std::make_unique<MemoryLink>(std::move(outbox), FileDescriptor(files[0]),
                                             FileDescriptor(files[1]));
    links_.at(offer.rank) = std::move(link);
  }

  const pb::Connect& plan_;
  const Doorbell& doorbell_;
  std::chrono::milliseconds timeout_ = handshake_timeout(plan_);
  std::shared_ptr<NetworkThread> network_;
  Links links_;
};

}  // namespace

int descriptors_to_link(int peers, bool tls) {
  // A link has a socket and three memory files, or over TCP a socket and a doorbell.
  constexpr int kForALink = 4;
  // The event loops of a dial and of the network thread.
  constexpr int kForLoops = 6;
  return peers == 0 ? 0 : kForLoops + peers * (kForALink + (tls ? kTunnelDescriptors : 0));
}

struct Mesh::Listeners {
  Endpoint add(const Endpoint& endpoint, const Terms& terms) {
    auto keep = [this](Connection connection) { accepted.push_back(std::move(connection)); };
    return all.emplace_back(io, endpoint, terms, log::kNoRank, keep).endpoint();
  }

  asio::io_context io;
  std::vector<Connection> accepted;
  std::list<Listener> all;
};

Mesh::Mesh(Terms terms) : terms_(std::move(terms)), listeners_(std::make_unique<Listeners>()) {
  places_.set_link_address("tugline-" + random_token(16));
  listeners_->add(abstract_endpoint(places_.link_address()), terms_);
}

Mesh::~Mesh() = default;

void Mesh::listen(const Address& address, const std::string& own_ip) {
  TcpEndpoint endpoint = address.resolve().front();
  places_.set_interface_ip(endpoint.address().to_string());
  try {
    try {
      endpoint = *as_tcp(listeners_->add(endpoint, terms_));
    } catch (const boost::system::system_error& error) {
      if (error.code() != boost::system::errc::address_not_available) throw;
      // It is another's address, such as a router's that forwards to this host.
      endpoint = *as_tcp(
          listeners_->add(TcpEndpoint(asio::ip::make_address(own_ip), address.port), terms_));
      places_.set_interface_ip(own_ip);
    }
  } catch (const boost::system::system_error& error) {
    throw Error(pb::Failure::CONFIG, "cannot listen at ", address.text(), ": ",
                error.code().message());
  }
  places_.set_address(address.host);
  places_.set_port(endpoint.port());
}

void Mesh::introduce(pb::Join& node) const { node.MergeFrom(places_); }

Links Mesh::connect(const pb::Connect& plan, const Doorbell& doorbell,
                    const std::atomic<bool>& stop) {
  TUGLINE_CHECK(listeners_ != nullptr, "a node was told to connect twice");
  require_descriptors(descriptors_to_link(plan.nodes_size() - 1, terms_.tls),
                      cat("rank ", plan.rank(), " of ", plan.nodes_size()));
  Linker linker(plan, doorbell);
  std::future<void> dialling = std::async(std::launch::async, [&] {
    for (const int peer : easiest_to_reach_first(plan)) {
      if (peer == plan.rank()) break;
      linker.dial_peer(peer, terms_);
    }
  });
  // It answers meanwhile, or it would be blamed for a peer that keeps it waiting.
  while (dialling.wait_for(std::chrono::seconds(0)) == std::future_status::timeout) {
    listeners_->io.run_one_for(std::chrono::milliseconds(1));
  }
  dialling.get();
  // The coordinator watches the peers, and ends the job if one never comes.
  while (!linker.is_done()) {
    if (stop) throw Error(pb::Failure::CANCELLED, "cancelled");
    listeners_->io.run_one_for(std::chrono::milliseconds(50));
    for (Connection& connection : std::exchange(listeners_->accepted, {}))
      linker.accept_peer(std::move(connection));
  }
  listeners_.reset();
  return std::move(linker).links();
}

}  // namespace tugline
