#pragma once

#include <chrono>

#include "device/device.hpp"

namespace meshmul::measure {

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The same on a device's own clock, for work that launches on it.
template <class Work>
double seconds_on(backend::Device& device, const Work& work) {
  device.hold_back();
  const auto start = device.record();
  work();
  return device.record()->seconds_since(*start);
}

}  // namespace meshmul::measure
