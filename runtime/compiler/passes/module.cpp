#include "runtime/compiler/passes/module.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <iomanip>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/listing.h"
#include "runtime/ir/verifier.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

/// Writes the listings of one run of the pipeline, if `TUGLINE_DUMP_PASSES` names a folder.
class PassDumper {
 public:
  PassDumper() {
    static std::atomic<int> runs = 0;
    const char* folder = std::getenv("TUGLINE_DUMP_PASSES");
    if (folder == nullptr || *folder == '\0') return;
    folder_ = folder;
    prefix_ = cat(getpid(), "-", std::setfill('0'), std::setw(4), runs++);
  }

  void dump(Module& module, const char* name) {
    if (folder_.empty()) return;
    std::error_code shown_by_the_stream;
    std::filesystem::create_directories(folder_, shown_by_the_stream);
    const auto path =
        folder_ / cat(prefix_, "-", std::setfill('0'), std::setw(2), count_++, "-", name, ".txt");
    std::ofstream file(path);
    for (const ir::Graph& graph : module.graphs()) file << listing(graph) << "\n";
    if (file.flush()) return;
    throw Error(pb::Failure::CONFIG, "cannot write ", path.string(),
                "; set TUGLINE_DUMP_PASSES to a writable folder, or unset it");
  }

 private:
  std::filesystem::path folder_;
  std::string prefix_;
  int count_ = 0;
};

void run_and_verify(Module& module, const std::string& name, void (*run)(Module&)) {
  run(module);
  module.commit();
  for (const pb::RankProgram& program : module.programs()) {
    const auto violation = ir::verify(program);
    TUGLINE_CHECK(!violation, "the pass ", name, " broke the program: ", *violation);
  }
}

}  // namespace

void run_passes(std::span<const Pass> passes, PassPhase phase, Module& module) {
  for (const pb::RankProgram& program : module.programs()) {
    // The dead ops of a capture may read values that nothing defines.
    const auto violation = ir::verify(
        program, phase == PassPhase::kLower ? ir::Inputs::kDeclared : ir::Inputs::kImplicit);
    TUGLINE_CHECK(!violation, "a program is invalid before its first pass: ", *violation);
  }
  PassDumper dumper;
  dumper.dump(module, "input");
  for (const Pass& pass : passes) {
    if (pass.phase != phase || !pass.applies(module)) continue;
    run_and_verify(module, pass.name, pass.run);
    if (phase == PassPhase::kOptimize) {
      run_and_verify(module, cat("dead_code, after ", pass.name, ","),
                     on_each_graph<eliminate_dead_code>);
      if (module.has_constant_weights()) module.release_unread_weights();
    }
    dumper.dump(module, pass.name);
  }
}

std::vector<ir::MutableGraph>& Module::graphs() {
  if (graphs_.empty()) {
    for (pb::RankProgram& program : programs_) graphs_.emplace_back(program);
  }
  return graphs_;
}

void Module::commit() {
  for (ir::MutableGraph& graph : graphs_) graph.commit();
  graphs_.clear();
}

const at::Tensor* Module::weight(const ir::Graph& graph, ir::Var variable) const {
  if (variable.index < 0 || !is_persistent(graph[variable])) return nullptr;
  const auto found = weights_->find(graph[variable].name());
  return found != weights_->end() && found->second.defined() ? &found->second : nullptr;
}

std::string Module::store(at::Tensor weight) {
  std::string name;
  do {
    name = cat("@frozen", stored_++);
  } while (weights_->contains(name));
  (*weights_)[name] = std::move(weight);
  return name;
}

ir::Var Module::add_variable(ir::MutableGraph& graph, const std::string& name) const {
  const at::Tensor& tensor = weights_->at(name);
  const ir::Var added = graph.builder().temporary(std::string(dtype_name(tensor.scalar_type())),
                                                  tensor.sizes().vec());
  graph.variable(added).set_kind(pb::Variable::STATE);
  graph.variable(added).set_name(name);
  return added;
}

std::multiset<std::string> Module::weights_read() {
  std::multiset<std::string> names;
  for (size_t each = 0; each < programs_.size(); ++each) {
    const ir::MutableGraph& graph = graphs()[each];
    auto add = [&](int index) {
      if (is_persistent(graph[index])) names.insert(graph[index].name());
    };
    for (int i = 0; i < graph.size(); ++i) {
      if (!graph.is_erased(i)) for_each_variable(graph.op(i).arguments(), add);
    }
    std::ranges::for_each(programs_[each].fetches(), add);
  }
  return names;
}

void Module::release_unread_weights() {
  const std::multiset<std::string> read = weights_read();
  std::erase_if(*weights_, [&](const auto& entry) { return !read.contains(entry.first); });
}

}  // namespace tugline
