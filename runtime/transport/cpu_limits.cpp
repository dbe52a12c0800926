#include "runtime/transport/cpu_limits.h"

#include <sched.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "runtime/base/text.h"

namespace tugline {
namespace {

using CgroupPath = std::filesystem::path;

void add_cores(pb::Join& node) {
  // One set holds 1,024 cores, and Linux supports 8,192.
  std::array<cpu_set_t, 8> allowed{};
  if (sched_getaffinity(0, sizeof allowed, allowed.data()) != 0) return node.add_cores(0);
  for (int core = 0; core < std::ssize(allowed) * CPU_SETSIZE; ++core) {
    if (CPU_ISSET_S(core, sizeof allowed, allowed.data())) node.add_cores(core);
  }
}

bool lists_controller(const std::string& list, const std::string& controller) {
  return cat(",", list, ",").find(cat(",", controller, ",")) != std::string::npos;
}

struct Cgroup {
  std::string controller;
  CgroupPath path;
  bool is_v1 = false;
};

/// Each line is "id:controllers:path". A controller is in v2 unless a v1 hierarchy has it.
std::optional<Cgroup> own_cgroup(const std::string& controller, const CgroupPath& root) {
  std::optional<Cgroup> found;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    if (lists_controller(controllers, controller)) return Cgroup{controller, path, true};
    if (id == "0") found = Cgroup{controller, path, false};
  }
  return found;
}

/// The table of mounts has a space or a backslash in a path as three octal digits.
CgroupPath mount_path(std::string text) {
  constexpr int kOctal = 8;
  for (size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 1)) {
    const auto code = std::strtol(text.substr(at + 1, 3).c_str(), nullptr, kOctal);
    text.replace(at, 4, 1, static_cast<char>(code));
  }
  return text;
}

/// The folders of the cgroup and of those above it, as far up as any mount shows them.
std::vector<CgroupPath> folders_of(const Cgroup& cgroup, const CgroupPath& root) {
  std::vector<CgroupPath> folders;
  std::ifstream file(root / "proc/self/mountinfo");
  for (std::string line; std::getline(file, line);) {
    // "id parent device top place options [tags] - type source controllers"
    std::istringstream text(line);
    const std::vector<std::string> words{std::istream_iterator<std::string>(text), {}};
    const auto dash = std::ranges::find(words, "-");
    if (dash - words.begin() < 6 || words.end() - dash < 3) continue;
    const bool has_controller =
        cgroup.is_v1 ? dash[1] == "cgroup" && lists_controller(words.back(), cgroup.controller)
                     : dash[1] == "cgroup2";
    // A container's mount may have its own cgroup at the top.
    const CgroupPath below = cgroup.path.lexically_relative(mount_path(words[3]));
    if (!has_controller || below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / mount_path(words[4]).relative_path());
    for (const CgroupPath& name : below) folders.push_back(folders.back() / name);
  }
  return folders;
}

/// Where there is none, v1 has -1 and v2 has "max".
std::optional<double> quota_in(const CgroupPath& folder, bool is_v1) {
  double quota = 0;
  double period = 0;
  if (is_v1) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  } else {
    std::ifstream(folder / "cpu.max") >> quota >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

void add_quotas(pb::Join& node, const CgroupPath& root) {
  const std::optional<Cgroup> cgroup = own_cgroup("cpu", root);
  if (!cgroup) return;
  for (const CgroupPath& folder : folders_of(*cgroup, root)) {
    const std::optional<double> cpus = quota_in(folder, cgroup->is_v1);
    struct stat status {};
    if (!cpus || stat(folder.c_str(), &status) != 0) continue;
    // Each container calls its own cgroup "/", but the inode is the same wherever it is seen.
    (*node.mutable_cpu_quotas())[status.st_ino] = *cpus;
  }
}

/// The variable may list a count for each level of nesting. OpenMP warns of a bad one itself.
void add_thread_limit(pb::Join& node) {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  std::istringstream text(setting == nullptr ? "" : setting);
  int count = 0;
  char next = ',';
  if (!(text >> count)) return;
  text >> next;
  if (count > 0 && next == ',') node.set_max_threads(count);
}

}  // namespace

uint64_t limited_memory(uint64_t bytes, const std::filesystem::path& root) {
  const std::optional<Cgroup> cgroup = own_cgroup("memory", root);
  if (!cgroup) return bytes;
  for (const CgroupPath& folder : folders_of(*cgroup, root)) {
    std::ifstream file(folder / (cgroup->is_v1 ? "memory.limit_in_bytes" : "memory.max"));
    if (uint64_t limit = 0; file >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

void add_cpu_limits(pb::Join& node, const std::filesystem::path& root) {
  add_cores(node);
  add_quotas(node, root);
  add_thread_limit(node);
}

}  // namespace tugline
