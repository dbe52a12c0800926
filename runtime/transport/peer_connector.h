#pragma once

#include <atomic>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include "messages/cluster.pb.h"
#include "runtime/transport/channel.h"
#include "runtime/transport/doorbell.h"
#include "runtime/transport/handshake.h"
#include "runtime/transport/link.h"

namespace tugline {

/// The most descriptors that `PeerConnector::connect` opens.
int descriptors_to_link(int peers, int channels, bool tls);

/// Opens a link to each other node, and a channel to some: shared memory on this host, and TCP
/// beyond it. Memory files can only be passed over a Unix socket, so a node listens on one, in the
/// abstract namespace. It listens only until all these are open.
class PeerConnector {
 public:
  explicit PeerConnector(HandshakeOptions options);
  PeerConnector(const PeerConnector&) = delete;
  PeerConnector& operator=(const PeerConnector&) = delete;
  ~PeerConnector();

  /// Also listens for other hosts, which will dial `address`. If that is not a local address, as
  /// behind NAT, it binds `own_ip` instead.
  void listen(const Address& address, const std::string& own_ip);

  /// Adds where this node listens, and whether it asks for TLS.
  void advertise(pb::Join& node) const;

  /// Dials some peers and then waits for the others, or until `stop` is set. `doorbell` will ring
  /// when a peer has sent something over its link. `channel_peers` also get a channel, and must
  /// request one in turn. Throws a fatal failure that names any peer that it cannot reach.
  std::pair<Links, CollectiveTransport> connect(const pb::Connect& plan,
                                                const std::set<int>& channel_peers,
                                                const Doorbell& doorbell,
                                                const std::atomic<bool>& stop);

 private:
  struct Listeners;

  HandshakeOptions options_;
  pb::Join endpoints_;
  std::unique_ptr<Listeners> listeners_;
};

}  // namespace tugline
