#include "runtime/kernels/portable.h"

namespace tugline {

const char* portable_twin(const std::string& /*op_type*/) { return nullptr; }

}  // namespace tugline
