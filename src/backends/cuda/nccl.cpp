// Exchanges between the GPUs of one process, as one group of NCCL's sends and receives.
#include "backends/cuda/libraries.hpp"

#if __has_include(<nccl.h>)
#include <nccl.h>

#include "base/text.hpp"

namespace meshmul::cuda {
namespace {

constexpr const char* variable = "MESHMUL_NCCL";

struct Library {
  SharedLibrary library = {variable, {"libnccl.so.2"}};
  // NOLINTBEGIN(readability-identifier-naming)
  MESHMUL_IMPORT(ncclGetErrorString);
  MESHMUL_IMPORT(ncclCommInitAll);
  MESHMUL_IMPORT(ncclGroupStart);
  MESHMUL_IMPORT(ncclGroupEnd);
  MESHMUL_IMPORT(ncclSend);
  MESHMUL_IMPORT(ncclRecv);
  // NOLINTEND(readability-identifier-naming)
};

class Nccl final : public backend::Collectives {
 public:
  explicit Nccl(const std::vector<std::shared_ptr<CudaDevice>>& devices)
      : devices_(devices), communicators_(devices.size()) {
    std::vector<int> ordinals;
    for (const auto& device : devices) ordinals.push_back(device->handle());
    check(nccl_.ncclCommInitAll(communicators_.data(), static_cast<int>(ordinals.size()),
                                ordinals.data()));
  }

  void exchange(backend::Pattern /*pattern*/, std::span<const backend::Message> messages) override {
    const std::scoped_lock lock(mutex_);
    check(nccl_.ncclGroupStart());
    ncclResult_t status = ncclSuccess;
    for (const backend::Message& message : messages) {
      const int sender = rank_of(message.sender);
      const int receiver = rank_of(message.receiver);
      if (status == ncclSuccess)
        status = nccl_.ncclSend(message.from, message.bytes, ncclUint8, receiver,
                                communicators_[sender], devices_[sender]->stream().handle());
      if (status == ncclSuccess)
        status = nccl_.ncclRecv(message.to, message.bytes, ncclUint8, sender,
                                communicators_[receiver], devices_[receiver]->stream().handle());
    }
    const ncclResult_t ending = nccl_.ncclGroupEnd();
    check(status != ncclSuccess ? status : ending);
  }

 private:
  int rank_of(const meshmul::Device& device) const {
    return static_cast<int>(
        std::find_if(devices_.begin(), devices_.end(),
                     [&](const auto& own) { return own.get() == &backend_of(device); }) -
        devices_.begin());
  }

  void check(ncclResult_t status) const {
    if (status != ncclSuccess) throw Error(concat("NCCL: ", nccl_.ncclGetErrorString(status)));
  }

  Library nccl_;
  std::vector<std::shared_ptr<CudaDevice>> devices_;
  std::vector<ncclComm_t> communicators_;
  std::mutex mutex_;
};

}  // namespace

backend::Collectives* open_nccl(const std::vector<std::shared_ptr<CudaDevice>>& devices) {
  try {
    return new Nccl(devices);
  } catch (const Error& failure) {
    report_if_chosen(variable, failure);
    return nullptr;
  }
}

}  // namespace meshmul::cuda

#else

meshmul::backend::Collectives* meshmul::cuda::open_nccl(
    const std::vector<std::shared_ptr<CudaDevice>>& /*devices*/) {
  return nullptr;
}

#endif
