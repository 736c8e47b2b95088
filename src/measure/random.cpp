#include "measure/random.hpp"

#include <algorithm>

#include "base/dtypes.hpp"

namespace meshmul::measure {

void Random::fill(void* data, DType type, int64_t count) {
  visit_dtype(real_type(type), [&]<class T>(T) {
    std::generate_n(static_cast<T*>(data), is_complex(type) ? 2 * count : count, [&] {
      if constexpr (std::is_same_v<T, bool>) {
        return (bits() & 1) != 0;
      } else if constexpr (std::is_integral_v<T>) {
        return static_cast<T>(bits());
      } else {
        return convert_element<T>(uniform());
      }
    });
  });
}

}  // namespace meshmul::measure
