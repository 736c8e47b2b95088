// Races kernels on seeded random data, in shuffled rounds, and checks every result.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "meshmul/options.hpp"
#include "meshmul/view.hpp"

namespace meshmul::bench {

/// A product to time. Every array is dense and row-major.
struct MESHMUL_API Problem {
  /// `batch` products of m by k with k by n. A transposed operand is stored the other way round.
  std::int64_t m = 0, n = 0, k = 0, batch = 1;
  bool trans_a = false, trans_b = false;
  DType dtype = DType::f32;
  /// Without it: f32 for 16-bit floats, i32 for narrow integers, else `dtype`.
  std::optional<DType> result_dtype = std::nullopt;
  Precision precision = Precision::standard;
  /// Set by `einsum`, and empty for a matrix product.
  std::string spec = {};
  Dims lhs_shape = {}, rhs_shape = {};

  /// A contraction of two operands, whose m, n, k and batch are its groups of indices.
  static Problem einsum(std::string spec, Dims lhs_shape, Dims rhs_shape);

  DType result() const;
  /// 2 * batch * m * n * k, and four times that for complex types.
  double flops() const;
  /// Of the two operands and the result.
  double bytes() const;
  /// Such as "512", "16x4096x1024 NT" or "ab,bc->ac".
  std::string label() const;
};

/// A problem's arrays. For a matrix product, transposes are already in the strides.
struct Arrays {
  ConstView lhs, rhs;
  View out;
};

/// Makes a problem's arrays when they are first asked for, and checks what was written to them.
class MESHMUL_API Data {
 public:
  Data(Problem problem, std::uint64_t seed);
  Data(const Data&) = delete;
  Data& operator=(const Data&) = delete;
  ~Data();

  const Problem& problem() const;
  std::uint64_t seed() const;
  const Arrays& arrays();
  /// Fills the result with values that no right answer holds.
  void spoil_result();
  /// What is wrong with the result, or nothing.
  std::optional<std::string> check_result();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// One kernel at work on one problem. An exception from it is recorded as the kernel's failure.
class MESHMUL_API Trial {
 public:
  virtual ~Trial() = default;
  /// Spoils the result, makes one call, and throws if the result is wrong. Returns its seconds.
  virtual double checked_call() = 0;
  /// The seconds that `calls` calls take in all. With `cold`, caches are emptied before each.
  virtual double time(std::int64_t calls, bool cold) = 0;
  /// Gives up the cores until the next call.
  virtual void rest() {}
};

struct Kernel {
  std::string name, group;
  /// "reference" for a rival, which ratios are taken against; else "meshmul" or "custom".
  std::string kind;
  /// Returns null for a problem that the kernel does not support.
  std::function<std::unique_ptr<Trial>(Data&)> start;
};

/// Sets a call up, outside the timing. An empty call means that the problem is not supported.
using Prepare = std::function<std::function<void()>(const Problem&, const Arrays&)>;

/// A kernel that runs in this process.
MESHMUL_API Kernel local_kernel(std::string name, std::string group, std::string kind,
                                Prepare prepare);

/// `meshmul`, the product as users call it; then, in the group `autokernel`, each usable entry of
/// the kernel table.
MESHMUL_API std::vector<Kernel> builtin_kernels();

struct Settings {
  int warmup = 5;  ///< calls before the first round
  int iters = 10;  ///< calls in a round, at least
  int rounds = 10;
  /// A round has more calls if it would be shorter than this.
  double min_round_seconds = 0.01;
  bool shuffle = true;  ///< the kernels' order, in each round
  bool cold = false;
  std::uint64_t seed = 42;
  /// Called between timings with the share that is done. Returning false abandons the problem.
  std::function<bool(double)> progress = {};
};

/// A figure with a 95% confidence interval; or, for times, with the quartiles.
struct Estimate {
  double value = 0, low = 0, high = 0;
};

struct MESHMUL_API Row {
  std::string name, group, kind;
  Problem problem;
  /// Why there are no times: the kernel failed, or its result was wrong.
  std::optional<std::string> failure = std::nullopt;
  double first_call_seconds = 0;
  /// For each round, the mean seconds of its calls.
  std::vector<double> samples = {};
  /// Speed over that of the fastest reference, paired by round.
  std::optional<Estimate> ratio = std::nullopt;

  /// The median round, and the quartiles.
  Estimate seconds() const;
  double flops_per_second() const;
};

/// One row for each kernel that supports the problem; none if `progress` abandoned it. Throws
/// ValueError for bad settings or sizes, and MemoryError if the arrays cannot fit.
MESHMUL_API std::vector<Row> race(const std::vector<Kernel>& kernels, const Problem& problem,
                                  const Settings& settings = {});

/// Throws as `race` would for this problem, with `copies` of its arrays in memory at once.
MESHMUL_API void check_fits(const Problem& problem, int copies = 1);

}  // namespace meshmul::bench
