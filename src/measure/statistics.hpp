// Summaries of timings. They assume no distribution, since noise only ever adds time.
#pragma once

#include <vector>

#include "meshmul/bench.hpp"

namespace meshmul::measure {

using bench::Estimate;

/// Interpolates between the two nearest values. There is at least one value.
double quantile(std::vector<double> values, double share);

inline double median(const std::vector<double>& values) { return quantile(values, 0.5); }

/// The median of numerators[i] / denominators[i], with its 95% interval by the sign test. Five
/// pairs or fewer cannot reach 95%, and give their whole range.
Estimate paired_ratio(const std::vector<double>& numerators,
                      const std::vector<double>& denominators);

}  // namespace meshmul::measure
