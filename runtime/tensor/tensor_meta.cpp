#include "runtime/tensor/tensor_meta.h"

#include <algorithm>

#include "runtime/base/error.h"

namespace tugline {

void check_meta(const pb::TensorMeta& meta, const at::Tensor& tensor) {
  const bool has_rows = tensor.defined() && !tensor.is_sparse() && tensor.dim() > 0;
  if (meta.is_nccl_id() && (!has_rows || tensor.scalar_type() != at::kByte ||
                            tensor.sizes() != c10::IntArrayRef(kNcclIdBytes) ||
                            !tensor.is_contiguous() || tensor.is_neg())) {
    throw Error(pb::Failure::CONFIG, "'", meta.name(), "' is an NCCL id, and must have ",
                kNcclIdBytes, " bytes in a row");
  }
  if (meta.lod().empty()) return;
  if (!has_rows) throw Error(pb::Failure::CONFIG, "'", meta.name(), "' has a LoD, and no rows");
  // Each level counts the sequences of the next, and the last one the rows.
  int64_t end = tensor.size(0);
  for (int level = meta.lod_size() - 1; level >= 0; --level) {
    const auto& offsets = meta.lod(level).offsets();
    if (offsets.size() < 2 || offsets[0] != 0 || *offsets.rbegin() != end ||
        !std::ranges::is_sorted(offsets)) {
      throw Error(pb::Failure::CONFIG, "level ", level, " of the LoD of '", meta.name(),
                  "' must have at least two offsets, which go from 0 to ", end, " and never fall");
    }
    end = offsets.size() - 1;
  }
}

}  // namespace tugline
