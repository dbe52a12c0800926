#include "runtime/transport/peer_connector.h"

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

/// The dialer's first message, which says who it is and what the connection is for.
struct Hello {
  enum Use : int32_t { kLink, kChannel };

  boost::endian::little_int32_buf_t rank;
  boost::endian::little_int32_buf_t use;
};

/// A one-byte message that carries `Count` descriptors as SCM_RIGHTS.
template <size_t Count>
struct FileMessage {
  using Files = std::array<int, Count>;

  FileMessage() {
    message.msg_iov = &data;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
  }
  FileMessage(const FileMessage&) = delete;
  FileMessage& operator=(const FileMessage&) = delete;

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Files))> control{};
  msghdr message{};
};

void await_peer(const FileDescriptor& socket, std::chrono::milliseconds handshake_timeout) {
  pollfd readable{socket.get(), POLLIN, 0};
  // The wait is longer than the peer's own handshake with a third rank may take.
  TEMP_FAILURE_RETRY(poll(&readable, 1, static_cast<int>(2 * handshake_timeout.count())));
}

/// This is just above the job's timeout, so that the coordinator reports a silent node first.
std::chrono::milliseconds handshake_timeout(const pb::Connect& plan) {
  const std::chrono::duration<double> limit(plan.timeout_seconds() + 1);
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::min<std::chrono::duration<double>>(limit, kHandshakeTimeout));
}

/// Gives the peer these memory files, and returns as many of the peer's.
template <size_t Count>
std::array<FileDescriptor, Count> swap_files(const FileDescriptor& socket, int peer,
                                             std::array<int, Count> files,
                                             std::chrono::milliseconds timeout) {
  FileMessage<Count> own;
  cmsghdr* rights = CMSG_FIRSTHDR(&own.message);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof files);
  std::memcpy(CMSG_DATA(rights), files.data(), sizeof files);
  check_system_call(sendmsg(socket.get(), &own.message, MSG_NOSIGNAL) == 1,
                    "offer shared memory to a peer");
  await_peer(socket, timeout);
  FileMessage<Count> incoming;
  const ssize_t received =
      recvmsg(socket.get(), &incoming.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  // The kernel drops the files that it has no descriptors for.
  errno = EMFILE;
  check_system_call((incoming.message.msg_flags & MSG_CTRUNC) == 0, "take a peer's shared memory");
  rights = CMSG_FIRSTHDR(&incoming.message);
  if (received != 1 || rights == nullptr || rights->cmsg_len != CMSG_LEN(sizeof files))
    throw Error(pb::Failure::NODE, "rank ", peer, " did not hand over its shared memory");
  std::memcpy(files.data(), CMSG_DATA(rights), sizeof files);
  std::array<FileDescriptor, Count> theirs;
  for (size_t i = 0; i < Count; ++i) theirs.at(i) = FileDescriptor(files.at(i));
  return theirs;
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

/// Turns connections into one rank's links and channels.
class Linker {
 public:
  Linker(const pb::Connect& plan, const std::set<int>& channel_peers, const Doorbell& doorbell)
      : plan_(plan),
        channel_peers_(channel_peers),
        doorbell_(doorbell),
        links_(plan.nodes_size()),
        channels_(plan.nodes_size()),
        missing_(plan.nodes_size() - 1 + channel_peers.size()) {}

  void dial_peer(int peer, const HandshakeOptions& options) {
    const pb::Join& node = plan_.nodes(peer);
    const Address address{node.address(), static_cast<uint16_t>(node.port())};
    try {
      for (const Hello::Use use : {Hello::kLink, Hello::kChannel}) {
        if (!is_missing(peer, use)) continue;
        Connection connection =
            shares_memory(node, plan_.nodes(plan_.rank()))
                ? dial(abstract_endpoint(node.link_address()), options, timeout_)
                : dial(address, options, timeout_);
        Hello hello{};
        hello.rank = plan_.rank();
        hello.use = use;
        check_system_call(
            ::send(connection.socket.get(), &hello, sizeof hello, MSG_NOSIGNAL) == sizeof hello,
            "greet a peer");
        add(peer, use, std::move(connection));
      }
    } catch (const Error& error) {
      // The peer is not to blame for this rank's limits.
      if (with_descriptor_limit(error.what())) throw;
      throw Error(node_failure(peer, node,
                               cat("cannot be reached from rank ", plan_.rank(), " at ",
                                   address.text(), ": ", error.what())));
    }
  }

  void accept_peer(Connection connection) {
    await_peer(connection.socket, timeout_);
    Hello hello{};
    const ssize_t count = recv(connection.socket.get(), &hello, sizeof hello, MSG_DONTWAIT);
    if (count == sizeof hello && is_missing(hello.rank.value(), hello.use.value()))
      return add(hello.rank.value(), hello.use.value(), std::move(connection));
    log::line(log::Level::kWarning, plan_.rank(), "listener", "dropped a connection",
              connection.peer_ip.empty() ? "" : " from ", connection.peer_ip,
              ": it is none of this rank's peers");
  }

  bool is_done() const { return missing_ == 0; }

  std::pair<Links, CollectiveTransport> result() && {
    return {std::move(links_), CollectiveTransport{plan_, std::move(channels_), outward_ip_}};
  }

 private:
  bool is_missing(int peer, int use) const {
    if (use == Hello::kChannel) return channel_peers_.contains(peer) && !channels_.at(peer);
    return use == Hello::kLink && peer >= 0 && peer < plan_.nodes_size() && peer != plan_.rank() &&
           !links_[peer];
  }

  void add(int peer, int use, Connection connection) {
    if (outward_ip_.empty() && !is_loopback(connection.own_ip)) outward_ip_ = connection.own_ip;
    if (use == Hello::kLink) {
      links_.at(peer) = link_over(peer, std::move(connection));
    } else {
      channels_.at(peer) = channel_over(peer, std::move(connection));
    }
    --missing_;
    if (!links_[peer] || !channels_[peer]) return;
    if (auto* link = dynamic_cast<TcpLink*>(links_[peer].get())) end_channel_with(*link, peer);
  }

  /// Only the link can tell a silent host from a slow peer, because it is always read.
  void end_channel_with(TcpLink& link, int peer) const {
    link.on_loss(
        [channel = std::weak_ptr(channels_[peer]), peer, node = plan_.nodes(peer),
         observer = as_seen_by(plan_.rank(), plan_.nodes(plan_.rank()))](const std::string& loss) {
          if (const auto open = channel.lock())
            open->fail(node_failure(peer, node, loss + observer));
        });
  }

  std::chrono::duration<double> connection_timeout() const {
    return std::chrono::duration<double>(plan_.timeout_seconds());
  }

  std::unique_ptr<Link> link_over(int peer, Connection connection) {
    if (connection.peer_ip.empty()) {
      FileDescriptor outbox = MemoryLink::make_outbox();
      auto [inbox, bell] = swap_files(connection.socket, peer,
                                      std::array{outbox.get(), doorbell_.file().get()}, timeout_);
      return std::make_unique<MemoryLink>(std::move(outbox), std::move(inbox), std::move(bell));
    }
    if (!network_) network_ = std::make_shared<NetworkThread>();
    connection.set_timeout(connection_timeout());
    return std::make_unique<TcpLink>(std::move(connection), network_, doorbell_);
  }

  std::unique_ptr<Channel> channel_over(int peer, Connection connection) const {
    if (connection.peer_ip.empty()) {
      const FileDescriptor outbox = make_channel_outbox(channel_peers_.size());
      const auto [inbox] = swap_files(connection.socket, peer, std::array{outbox.get()}, timeout_);
      return make_memory_channel(peer, std::move(connection), outbox, inbox);
    }
    // A slow peer reads nothing for a long time.
    connection.set_idle_timeout(connection_timeout());
    return make_socket_channel(peer, std::move(connection));
  }

  const pb::Connect& plan_;
  const std::set<int>& channel_peers_;
  const Doorbell& doorbell_;
  std::chrono::milliseconds timeout_ = handshake_timeout(plan_);
  std::shared_ptr<NetworkThread> network_;
  Links links_;
  Channels channels_;
  size_t missing_;
  std::string outward_ip_;
};

}  // namespace

int descriptors_to_link(int peers, int channels, bool tls) {
  // A link has a socket and three memory files, or over TCP a socket and a doorbell.
  constexpr int kForALink = 4;
  // The event loops of a dial and of the network thread.
  constexpr int kForLoops = 6;
  // A channel keeps its socket, and has two memory files only until it has mapped them.
  const int for_channels = channels == 0 ? 0 : channels + 2;
  const int for_tunnels = tls ? (peers + channels) * kTunnelDescriptors : 0;
  return peers == 0 ? 0 : kForLoops + peers * kForALink + for_channels + for_tunnels;
}

struct PeerConnector::Listeners {
  Endpoint add(const Endpoint& endpoint, const HandshakeOptions& options) {
    auto keep = [this](Connection connection) { accepted.push_back(std::move(connection)); };
    return all.emplace_back(io, endpoint, options, log::kNoRank, keep).endpoint();
  }

  asio::io_context io;
  std::vector<Connection> accepted;
  std::list<Listener> all;
};

PeerConnector::PeerConnector(HandshakeOptions options)
    : options_(std::move(options)), listeners_(std::make_unique<Listeners>()) {
  endpoints_.set_tls(options_.tls);
  endpoints_.set_link_address("tugline-" + random_token(16));
  listeners_->add(abstract_endpoint(endpoints_.link_address()), options_);
}

PeerConnector::~PeerConnector() = default;

void PeerConnector::listen(const Address& address, const std::string& own_ip) {
  TcpEndpoint endpoint = address.resolve().front();
  try {
    try {
      endpoint = *as_tcp(listeners_->add(endpoint, options_));
    } catch (const boost::system::system_error& error) {
      if (error.code() != boost::system::errc::address_not_available) throw;
      // It is another's address, such as a router's that forwards to this host.
      endpoint = *as_tcp(
          listeners_->add(TcpEndpoint(asio::ip::make_address(own_ip), address.port), options_));
    }
  } catch (const boost::system::system_error& error) {
    throw Error(pb::Failure::CONFIG, "cannot listen at ", address.text(), ": ",
                error.code().message());
  }
  endpoints_.set_address(address.host);
  endpoints_.set_port(endpoint.port());
}

void PeerConnector::advertise(pb::Join& node) const { node.MergeFrom(endpoints_); }

std::pair<Links, CollectiveTransport> PeerConnector::connect(const pb::Connect& plan,
                                                             const std::set<int>& channel_peers,
                                                             const Doorbell& doorbell,
                                                             const std::atomic<bool>& stop) {
  TUGLINE_CHECK(listeners_ != nullptr, "a node was told to connect twice");
  require_descriptors(descriptors_to_link(plan.nodes_size() - 1,
                                          static_cast<int>(channel_peers.size()), options_.tls),
                      cat("rank ", plan.rank(), " of ", plan.nodes_size()));
  Linker linker(plan, channel_peers, doorbell);
  std::future<void> dialling = std::async(std::launch::async, [&] {
    for (const int peer : easiest_to_reach_first(plan)) {
      if (peer == plan.rank()) break;
      linker.dial_peer(peer, options_);
    }
  });
  // Keep accepting while dialling, or this rank would be blamed for a peer that keeps it waiting.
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
  return std::move(linker).result();
}

}  // namespace tugline
