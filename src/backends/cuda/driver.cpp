#include "backends/cuda/driver.hpp"

#include "base/text.hpp"
#include "meshmul/error.hpp"

namespace meshmul::cuda {

void Driver::check(CUresult status, const char* call) const {
  if (status == CUDA_SUCCESS) return;
  const char* cause = nullptr;
  cuGetErrorString(status, &cause);
  const std::string message =
      concat("CUDA: ", call, " failed: ", cause != nullptr ? cause : "unknown error", " (",
             static_cast<int>(status), ")",
             status == CUDA_ERROR_NOT_INITIALIZED
                 ? "; a GPU that was used before a fork cannot be used after it"
                 : "");
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw MemoryError(message);
  throw Error(message);
}

}  // namespace meshmul::cuda
