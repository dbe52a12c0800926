#include "runtime/transport/identity.h"

#include <torch/headeronly/version.h>
#include <unistd.h>

#include <boost/asio/ip/host_name.hpp>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "runtime/base/error.h"
#include "runtime/transport/address.h"
#include "runtime/transport/cpu_limits.h"
#include "runtime/transport/shared_memory.h"

namespace tugline {
namespace {

void add_devices(pb::Join& node) {
  node.add_devices("cpu");
  std::error_code no_driver;
  for ([[maybe_unused]] const auto& gpu :
       std::filesystem::directory_iterator("/proc/driver/nvidia/gpus", no_driver)) {
    node.add_devices(cat("cuda:", node.devices_size() - 1));
  }
}

}  // namespace

pb::Join this_node(const std::string& torch_version) {
  pb::Join node;
  const char* name = std::getenv("TUGLINE_HOST");
  node.set_host(name != nullptr && *name != '\0' ? name : boost::asio::ip::host_name());
  node.set_pid(getpid());
  std::ifstream("/proc/sys/kernel/random/boot_id") >> *node.mutable_kernel();
  std::error_code no_proc;
  node.set_network(
      cat(node.host(), " ",
          std::filesystem::read_symlink("/proc/thread-self/ns/net", no_proc).string()));
  add_cpu_limits(node);
  node.set_memory_bytes(
      limited_memory(static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * page_size()));
  add_devices(node);
  // Builds of one release, such as "+cpu" and "+cu130", have the same operators.
  node.set_torch_version(torch_version.empty() ? TORCH_VERSION
                                               : torch_version.substr(0, torch_version.find('+')));
  return node;
}

bool shares_memory(const pb::Join& one, const pb::Join& other) {
  return one.kernel() == other.kernel() && one.network() == other.network();
}

std::string describe_node(const pb::Join& node) {
  const bool address_tells =
      !node.address().empty() && !is_loopback(node.address()) && node.address() != node.host();
  return cat("pid ", node.pid(), " on ", node.host(), address_tells ? " at " + node.address() : "");
}

std::string resources_of(const pb::Join& node) {
  std::string text = cat(node.cores_size(), node.cores_size() == 1 ? " core, " : " cores, ");
  double quota = node.cores_size();
  for (const auto& [cgroup, cpus] : node.cpu_quotas()) quota = std::min(quota, cpus);
  if (quota < node.cores_size()) text += cat("a CPU quota of ", quota, ", ");
  text += cat(node.memory_bytes() >> 30, " GiB");
  for (const std::string& device : node.devices()) text += ", " + device;
  return cat(text, " and torch ", node.torch_version());
}

std::string as_seen_by(int rank, const pb::Join& node) {
  return cat(", as rank ", rank, " on ", node.host(), " sees it");
}

pb::Failure node_failure(int rank, const pb::Join& node, const std::string& cause) {
  pb::Failure failure =
      Error(pb::Failure::NODE, "rank ", rank, " (", describe_node(node), ") ", cause).failure();
  failure.set_rank(rank);
  failure.set_host(node.host());
  failure.set_fatal(true);
  return failure;
}

}  // namespace tugline
