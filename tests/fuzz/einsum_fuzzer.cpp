// Any einsum string, on small arrays of ones, either gives a plausible result or a typed error.
#include <algorithm>
#include <cstdlib>
#include <meshmul/meshmul.hpp>

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace meshmul;
  constexpr std::size_t shape_bytes = 4;
  if (size < shape_bytes) return 0;
  const std::string spec(data + shape_bytes, data + size);
  static const std::vector<double> ones(27, 1);
  std::vector<ConstView> views;
  // Each operand's byte holds its rank, and then its extents, in two bits each.
  for (std::size_t i = 0; i <= std::min<std::size_t>(std::count(spec.begin(), spec.end(), ','), 3);
       ++i) {
    Dims shape;
    for (int axis = 1; axis <= data[i] % 4; ++axis) shape.push_back(data[i] >> 2 * axis & 3);
    views.emplace_back(ones.data(), shape);
  }
  try {
    const auto sums = einsum(spec, {views.begin(), views.end()}).to_vector<double>();
    if (std::adjacent_find(sums.begin(), sums.end(), std::not_equal_to()) != sums.end())
      std::abort();
  } catch (const ValueError&) {
    return 0;
  }
  return 0;
}
