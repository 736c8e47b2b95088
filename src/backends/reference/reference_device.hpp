#pragma once

#include "device/host_device.hpp"

namespace meshmul::reference {

/// The oracle: plain loops on one thread, summing in long double or in 64-bit integers. It shares
/// no planning, packing or arithmetic with the other devices.
class ReferenceDevice final : public backend::HostDevice {
 public:
  backend::Description describe() const override;
  std::vector<backend::Config> candidates(const Contraction& contraction) const override;
  std::unique_ptr<backend::Kernel> prepare(const Contraction& contraction) override;
  std::unique_ptr<backend::Kernel> prepare(const Contraction& contraction,
                                           const backend::Config& config) override;
  std::unique_ptr<backend::Kernel> prepare(const Map& map) override;
  std::unique_ptr<backend::Kernel> prepare(const Reduce& reduce) override;
  std::vector<Dims> weight_tiling(DType lhs, DType rhs, DType result, int64_t depth) const override;
};

/// The offset of every point of a group in one array, the group's first index moving fastest.
std::vector<int64_t> offsets_of(const IndexGroup& group, IndexMap Index::* array);

/// One element, whatever its type.
std::complex<long double> load(DType type, const void* array, int64_t offset);
void store(DType type, void* array, int64_t offset, std::complex<long double> value);

}  // namespace meshmul::reference
