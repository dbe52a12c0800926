#include "runtime/transport/cpu_limits.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "runtime/base/text.h"

namespace tugline {
namespace {

/// A root folder with the files that a kernel would show.
class CpuLimits : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void put(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << "\n";
  }

  pb::Join limits() const {
    pb::Join node;
    add_cpu_limits(node, root_);
    return node;
  }

  std::vector<double> quotas() const {
    const pb::Join node = limits();
    std::vector<double> found;
    found.reserve(node.cpu_quotas_size());
    for (const auto& [cgroup, cpus] : node.cpu_quotas()) found.push_back(cpus);
    return found;
  }

  uint64_t memory_of(uint64_t host) const { return limited_memory(host, root_); }

 private:
  std::filesystem::path root_ = cat(testing::TempDir(), "tugline-cgroups-", getpid());
};

TEST_F(CpuLimits, VersionTwoHasAQuotaAtAnyLevel) {
  put("proc/self/cgroup", "0::/pods/pod:1/box");
  put("proc/self/mountinfo",
      "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
      "30 20 0:26 / /c\\040g rw shared:4 - cgroup2 cgroup2 rw");
  put("c g/pods/cpu.max", "600000 100000");
  put("c g/pods/pod:1/cpu.max", "max 100000");
  put("c g/pods/pod:1/box/cpu.max", "125000 50000");
  put("c g/pods/other/cpu.max", "100000 100000");
  EXPECT_THAT(quotas(), testing::UnorderedElementsAre(6, 2.5));
}

TEST_F(CpuLimits, MemoryIsTheLeastOfTheHostsAndEachCgroups) {
  EXPECT_EQ(memory_of(900), 900);
  put("proc/self/cgroup", "0::/pod/box");
  put("proc/self/mountinfo", "30 20 0:26 / /cg rw - cgroup2 cgroup2 rw");
  put("cg/pod/memory.max", "500");
  put("cg/pod/box/memory.max", "max");
  EXPECT_EQ(memory_of(900), 500);
  EXPECT_EQ(memory_of(400), 400);
}

TEST_F(CpuLimits, ACgroupNamespaceShowsItsOwnAtTheTop) {
  put("proc/self/cgroup", "0::/");
  put("proc/self/mountinfo", "30 20 0:26 / /cg ro - cgroup2 cgroup rw");
  put("cg/cpu.max", "400000 100000");
  EXPECT_THAT(quotas(), testing::ElementsAre(4));
}

TEST_F(CpuLimits, VersionOneInAContainerThatSeesOnlyItsPartOfTheTree) {
  put("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/c1/job/step\n0::/");
  put("proc/self/mountinfo",
      "31 20 0:27 /docker/c1 /cg/cpuset ro - cgroup cgroup rw,cpuset\n"
      "32 20 0:28 /docker/c2 /cg/other ro - cgroup cgroup rw,cpu,cpuacct\n"
      "33 20 0:28 /docker/c1 /cg/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct");
  for (const auto& [folder, quota] : {std::pair("cpuset", "50000"),
                                      {"other", "50000"},
                                      {"cpu,cpuacct", "400000"},
                                      {"cpu,cpuacct/job", "300000"},
                                      {"cpu,cpuacct/job/step", "-1"}}) {
    put(cat("cg/", folder, "/cpu.cfs_quota_us"), quota);
    put(cat("cg/", folder, "/cpu.cfs_period_us"), "100000");
  }
  EXPECT_THAT(quotas(), testing::UnorderedElementsAre(4, 3));
}

TEST_F(CpuLimits, WithoutCgroupsThereAreOnlyCores) {
  EXPECT_THAT(quotas(), testing::IsEmpty());
  EXPECT_GT(limits().cores_size(), 0);
}

TEST_F(CpuLimits, OmpNumThreadsIsReadAsOpenMpReadsIt) {
  for (const auto& [text, count] :
       {std::pair("3", 3), {" 4,2", 4}, {"", 0}, {"0", 0}, {"-2", 0}, {"2x", 0}, {"all", 0}}) {
    setenv("OMP_NUM_THREADS", text, 1);
    EXPECT_EQ(limits().max_threads(), count) << text;
  }
  unsetenv("OMP_NUM_THREADS");
}

}  // namespace
}  // namespace tugline
