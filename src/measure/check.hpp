// Checks a product of random data in time proportional to the arrays' sizes.
#pragma once

#include <optional>
#include <string>

#include "device/device.hpp"

namespace meshmul::measure {

/// What is wrong with c, a plain product of a and b in host memory, or nothing.
///
/// Two tests: C x against A (B x) for a random x, which sees every element; and some hundreds of
/// single elements against the promised error bound. Integers must be exact. The first test's
/// tolerance assumes operands of mean zero, such as `Random::fill` makes.
std::optional<std::string> check_product(const Contraction& contraction,
                                         const backend::Arguments& arrays, std::uint64_t seed);

}  // namespace meshmul::measure
