// A problem's description in device memory, ready to be joined with addresses.
#pragma once

#include "backends/gpu/arguments.hpp"
#include "backends/gpu/problem.hpp"
#include "device/device.hpp"

namespace meshmul::gpu {

class Binding {
 public:
  /// `own_type` is the type in which the epilogue's first input arrives.
  Binding(backend::Device& device, const Problem& problem, DType own_type);

  Arguments bind(const backend::Arguments& arguments) const;

 private:
  std::shared_ptr<backend::Buffer> table_;
  Arguments fixed_ = {};
  DType sum_type_;
  int extras_;
};

}  // namespace meshmul::gpu
