// Long runs of one product, in dependent chains.
#include <cstring>
#include <numbers>

#include "base/dtypes.hpp"
#include "base/text.hpp"
#include "bench/problem.hpp"
#include "measure/random.hpp"
#include "measure/timing.hpp"
#include "meshmul/meshmul.hpp"
#include "tune/cache.hpp"

namespace meshmul::bench {
namespace {

View writable(const ConstView& view) {
  return {const_cast<void*>(view.data()), view.dtype(), view.shape()};
}

/// A cosine transform, with its rows shuffled and random signs, or phases, on its columns.
void make_orthogonal(const View& matrix, std::uint64_t seed) {
  const int64_t n = matrix.shape()[0];
  measure::Random random(seed);
  Dims rows = axes_up_to(n);
  random.shuffle(std::span(rows.begin(), rows.end()));
  std::vector<std::complex<double>> phases(n);
  for (auto& phase : phases)
    phase = std::polar(1.0, std::numbers::pi * (is_complex(matrix.dtype())
                                                    ? random.uniform()
                                                    : static_cast<double>(random.below(2))));
  std::vector<double> cosines(8 * n);
  for (int64_t i = 0; i < 8 * n; ++i)
    cosines[i] = std::sqrt(2.0 / static_cast<double>(n)) *
                 std::cos(std::numbers::pi * static_cast<double>(i) / static_cast<double>(4 * n));
  visit_dtype(matrix.dtype(), [&]<class T>(T) {
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t j = 0; j < n; ++j)
        static_cast<T*>(matrix.data())[i * n + j] =
            convert_element<T>(phases[j] * cosines[(2 * rows[i] + 1) * (2 * j + 1) % (8 * n)]);
    }
  });
}

}  // namespace

Row run_chains(std::int64_t size, DType dtype, const ChainSettings& settings) {
  if (settings.length < 1 || settings.iterations < 1)
    throw ValueError("a chain's length and the iterations must be at least 1");
  const Problem problem = {.m = size,
                           .n = size,
                           .k = size,
                           .dtype = dtype,
                           .result_dtype = dtype,
                           .device = settings.device};
  check_fits(problem, 2);
  Row row = {"meshmul", "chain", "meshmul", problem};
  Data data(problem, settings.seed);
  const Arrays& arrays = data.arrays();
  if (is_inexact(dtype)) make_orthogonal(writable(arrays.lhs), settings.seed);
  const Array start = as_array(arrays.rhs);
  Placed placed(data);
  const auto kernel = tune::prepare(placed.device(), geometry_of(problem).contraction);

  // The two buffers alternate so that the last product is from `rhs` into `out`, and can be
  // checked.
  void* const buffers[] = {placed.first().c, const_cast<void*>(placed.first().b)};
  // Products between readings of the clock.
  const int batch = size < 256 || !placed.device().traits().uses_host_cores ? settings.length : 1;
  std::optional<Array> answer;
  double total = 0;
  while (std::ssize(row.samples) < settings.iterations || total < settings.duration_seconds) {
    data.spoil_result();
    placed.send(buffers[0], arrays.out);
    placed.send(buffers[settings.length % 2], start.view());
    double seconds = 0;
    for (int left = settings.length; left > 0;) {
      const double done = (static_cast<double>(row.samples.size()) + 1 -
                           static_cast<double>(left) / settings.length) /
                          settings.iterations;
      if (settings.progress &&
          !settings.progress(
              settings.duration_seconds > 0 ? (total + seconds) / settings.duration_seconds : done))
        return row;
      seconds += measure::seconds_on(placed.device(), [&] {
        for (int i = 0; i < batch; ++i, --left)
          kernel->launch({placed.first().a, buffers[left % 2], buffers[(left - 1) % 2]});
      });
      if (row.first_call_seconds == 0) row.first_call_seconds = seconds / batch;
    }
    placed.fetch(arrays.out, buffers[0]);
    if (!answer) {
      placed.fetch(arrays.rhs, buffers[1]);
      row.failure = data.check_result();
      answer = as_array(arrays.out);
    } else if (std::memcmp(answer->view().data(), arrays.out.data(), bytes_of(arrays.out)) != 0) {
      row.failure = concat("after ", rounded(total), " s, chain ", row.samples.size() + 1,
                           " differs from the first, on the same data");
    }
    if (row.failure) {
      row.samples.clear();
      break;
    }
    row.samples.push_back(seconds / settings.length);
    total += seconds;
  }
  return row;
}

}  // namespace meshmul::bench
