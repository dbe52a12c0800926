#include "runtime/collective/nccl_sockets.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <set>

#include "runtime/base/log.h"
#include "runtime/device/gpu_library.h"
#include "runtime/transport/address.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

constexpr const char* kInterfaceVariable = "NCCL_SOCKET_IFNAME";
// NCCL ignores IPv6's loopback address.
constexpr const char* kLoopbackIp = "127.0.0.1";

bool has_tls(const pb::Connect& plan) { return std::ranges::any_of(plan.nodes(), &pb::Join::tls); }

/// A variable that we set would override the files from which NCCL reads its defaults.
bool nccl_conf_names_an_interface() {
  const char* const named = std::getenv("NCCL_CONF_FILE");
  const char* const home = std::getenv("HOME");
  const std::string users =
      named != nullptr ? named : cat(home != nullptr ? home : "", "/.nccl.conf");
  for (const std::string& path : {users, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(cat(kInterfaceVariable, "="))) return true;
    }
  }
  return false;
}

/// Returns the interface of `ip`, or none if the user has chosen one.
std::optional<std::string> set_nccl_variables(const std::string& ip) {
  // This diagnostic service answers any local user, on a fixed port.
  setenv("NCCL_RAS_ENABLE", "0", /*replace=*/0);
  if (std::getenv(kInterfaceVariable) != nullptr) return std::nullopt;
  // The interface in nccl.conf applies only to jobs that span hosts.
  if (!is_loopback(ip) && nccl_conf_names_an_interface()) return std::nullopt;
  const std::string name = interface_with(ip);
  // Without the "=" it would be a prefix.
  setenv(kInterfaceVariable, cat("=", name).c_str(), /*replace=*/0);
  setenv("NCCL_SOCKET_FAMILY", ip.find(':') == std::string::npos ? "AF_INET" : "AF_INET6",
         /*replace=*/0);
  return name;
}

/// Returns false if NCCL is already bound to another interface: it chooses once for each process.
bool bind_nccl(const std::string& ip, int rank) {
  static const std::optional<std::string> kBound = set_nccl_variables(ip);
  if (!kBound || *kBound == interface_with(ip)) return true;
  log::line(log::Level::kWarning, rank, "nccl", "an earlier job of this process has bound NCCL to ",
            *kBound, " and this one needs ", interface_with(ip),
            ", so its tensors go through host memory; to use NCCL, run it in a new process or set ",
            kInterfaceVariable);
  return false;
}

/// Returns the distinct values that the ranks publish for `key`.
std::set<std::string> values_of_all(Rendezvous& rendezvous, const char* key, int rank, int size,
                                    const std::string& own) {
  rendezvous.publish(cat(key, "/", rank), own);
  std::set<std::string> values{own};
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) values.insert(rendezvous.await(cat(key, "/", peer)));
  }
  return values;
}

bool are_on_one_host(const pb::Connect& plan, const std::vector<int>& ranks) {
  return std::ranges::all_of(
      ranks, [&](int rank) { return shares_memory(plan.nodes(rank), plan.nodes(ranks[0])); });
}

}  // namespace

bool nccl_would_bypass_tls(const pb::Connect& plan, const std::vector<int>& ranks) {
  return has_tls(plan) && !are_on_one_host(plan, ranks);
}

bool prepare_nccl(Rendezvous& rendezvous, const CollectiveTransport& transport, int size, int gpu) {
  const int rank = transport.plan.rank();
  const std::string identity = require_gpu(gpu).identity(gpu);
  if (std::ssize(values_of_all(rendezvous, "gpu", rank, size, identity)) < size) return false;
  const bool stays_here = transport.outward_ip.empty() || has_tls(transport.plan);
  const bool is_bound = bind_nccl(stays_here ? kLoopbackIp : transport.outward_ip, rank);
  return !values_of_all(rendezvous, "bound", rank, size, is_bound ? "yes" : "no").contains("no");
}

}  // namespace tugline
