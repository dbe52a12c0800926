#include "runtime/serving/export_weights.h"

#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "runtime/base/checksum.h"
#include "runtime/base/error.h"
#include "runtime/ir/ops.h"
#include "runtime/serving/model_source.h"
#include "runtime/tensor/layout.h"
#include "runtime/tensor/safetensors.h"
#include "runtime/tensor/stored.h"

namespace tugline {
namespace {

/// One safetensors file of an export, whose header it has read. An export of version 1 lists no
/// checksum for it.
class WeightFile {
 public:
  WeightFile(std::filesystem::path path, std::optional<pb::FileChecksum> listed)
      : path_(std::move(path)), listed_(std::move(listed)), written_at_(written_at()) {
    std::error_code problem;
    const uintmax_t bytes = file_size(path_, problem);
    if (problem) refuse(problem.message());
    if (listed_ && bytes != listed_->bytes()) {
      refuse(cat("it is ", bytes < listed_->bytes() ? "cut short" : "damaged", ", with ", bytes,
                 " bytes where the export wrote ", listed_->bytes()));
    }
    tensors_ = list_safetensors(path_);
  }

  bool holds(const pb::WantedWeight& weight) const {
    return tensors_.contains(weight.whole().name());
  }

  void verify() const {
    try {
      if (listed_ && checksum_of_file(path_) != listed_->xxh3())
        refuse("it is damaged, for its checksum is not the one that the export wrote");
    } catch (const std::system_error& error) {
      refuse(error.what());
    }
  }

  /// Reads those of the plan's weights that it holds. The checksum comes just before, so that the
  /// file is read from the disk once.
  void read(const pb::StagePlan& plan, State& state) const {
    bool is_verified = false;
    for (const pb::WantedWeight& weight : plan.weights()) {
      if (!holds(weight)) continue;
      if (!std::exchange(is_verified, true)) verify();
      state[weight.name()] = read_stored(location_of(weight));
    }
    if (is_verified && written_at() != written_at_) refuse("it changed while it was being read");
  }

 private:
  [[noreturn]] void refuse(const std::string& reason) const {
    throw Error(pb::Failure::CONFIG, "cannot read ", path_.string(), ": ", reason);
  }

  std::filesystem::file_time_type written_at() const {
    std::error_code problem;
    const auto time = last_write_time(path_, problem);
    if (problem) refuse(problem.message());
    return time;
  }

  pb::StoredTensor location_of(const pb::WantedWeight& weight) const {
    const pb::Variable& whole = weight.whole();
    pb::StoredTensor stored = tensors_.at(whole.name());
    if (stored.stored_dtype() != whole.dtype() ||
        !std::ranges::equal(stored.sizes(), whole.sizes())) {
      throw Error(pb::Failure::CONFIG, "'", whole.name(), "' in ", stored.path(), " is ",
                  stored.stored_dtype(), " ",
                  c10::IntArrayRef(stored.sizes().data(), stored.sizes().size()),
                  ", and the program needs ", whole.dtype(), " ", sizes_of(whole));
    }
    stored.set_dtype(whole.dtype());
    *stored.mutable_strides() = whole.strides();
    if (weight.has_slice()) *stored.mutable_slice() = weight.slice();
    return stored;
  }

  std::filesystem::path path_;
  std::optional<pb::FileChecksum> listed_;
  std::filesystem::file_time_type written_at_;
  std::map<std::string, pb::StoredTensor> tensors_;
};

/// Exports are compared by checksum, because each host may have exported the model for itself.
std::vector<WeightFile> weight_files_of(const pb::StagePlan& plan) {
  const std::filesystem::path folder = plan.folder();
  const pb::ExportedModel model = read_exported(folder);
  if (!std::ranges::equal(model.weight_checksums(), plan.weight_checksums(), {},
                          &pb::FileChecksum::xxh3, &pb::FileChecksum::xxh3)) {
    throw Error(pb::Failure::CONFIG, folder.string(),
                " holds other weights than the export that rank 0 has read; give every rank a "
                "copy of one export");
  }
  std::vector<WeightFile> files;
  files.reserve(model.weight_files_size());
  for (int i = 0; i < model.weight_files_size(); ++i) {
    files.emplace_back(
        folder / model.weight_files(i),
        model.weight_checksums().empty() ? std::nullopt : std::optional(model.weight_checksums(i)));
  }
  return files;
}

}  // namespace

void read_weights(const pb::StagePlan& plan, State& state) {
  const std::vector<WeightFile> files = weight_files_of(plan);
  for (const pb::WantedWeight& weight : plan.weights()) {
    if (std::ranges::any_of(files, [&](const WeightFile& file) { return file.holds(weight); }))
      continue;
    // Damage to a header can hide a name, and only a checksum tells whose header it is.
    std::ranges::for_each(files, &WeightFile::verify);
    throw Error(pb::Failure::CONFIG, "the weights of ", plan.folder(), " lack '",
                weight.whole().name(), "'");
  }
  for (const WeightFile& file : files) file.read(plan, state);
}

}  // namespace tugline
