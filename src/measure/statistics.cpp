#include "measure/statistics.hpp"

#include <algorithm>
#include <cmath>

namespace meshmul::measure {

double quantile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  const double position = share * static_cast<double>(values.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)],
                   position - static_cast<double>(below));
}

Estimate paired_ratio(const std::vector<double>& numerators,
                      const std::vector<double>& denominators) {
  std::vector<double> ratios(std::min(numerators.size(), denominators.size()));
  for (std::size_t i = 0; i < ratios.size(); ++i) ratios[i] = numerators[i] / denominators[i];
  std::sort(ratios.begin(), ratios.end());
  // Drop values from each end while the chance that so few lie below the median is under 2.5%.
  const auto count = static_cast<double>(ratios.size());
  double log_term = -count * std::log(2.0);
  double chance = std::exp(log_term);
  std::size_t dropped = 0;
  for (;; ++dropped) {
    log_term += std::log((count - static_cast<double>(dropped)) / static_cast<double>(dropped + 1));
    chance += std::exp(log_term);
    if (chance > 0.025) break;
  }
  return {median(ratios), ratios[dropped], ratios[ratios.size() - 1 - dropped]};
}

}  // namespace meshmul::measure
