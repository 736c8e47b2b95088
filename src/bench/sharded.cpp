// Times products that are split over devices, of which each rank makes and checks only its own
// shards.
#include <sys/resource.h>

#include <algorithm>
#include <cstring>

#include "api/dispatch.hpp"
#include "api/distributed.hpp"
#include "api/platforms.hpp"
#include "base/dtypes.hpp"
#include "base/text.hpp"
#include "bench/problem.hpp"
#include "measure/check.hpp"
#include "measure/random.hpp"
#include "measure/statistics.hpp"
#include "measure/timing.hpp"
#include "meshmul/meshmul.hpp"

namespace meshmul::bench {
namespace {

/// Part of a random matrix. Each run of columns has a seed of its own, so any part can be made
/// alone.
Array random_part(std::uint64_t seed, DType type, const Region& region) {
  constexpr int64_t run = 256;
  const int64_t size = itemsize(type);
  const auto buffer = backend_of(host_device()).allocate(volume(region) * size);
  auto* to = static_cast<std::byte*>(buffer->data());
  std::vector<std::complex<double>> values(run);
  const int64_t end = region.start[1] + region.size[1];
  for (int64_t row = region.start[0]; row < region.start[0] + region.size[0]; ++row) {
    for (int64_t column = region.start[1]; column < end; column = (column / run + 1) * run) {
      measure::Random(measure::Random(seed ^ row << 32 ^ column / run).bits())
          .fill(values.data(), type, run);
      const int64_t bytes = std::min(end - column, run - column % run) * size;
      to =
          std::copy_n(reinterpret_cast<std::byte*>(values.data()) + column % run * size, bytes, to);
    }
  }
  return ArrayState::make({type, region.size}, Format(Layout::row_major(2), host_sharding()),
                          {buffer}, false);
}

double highest(double own) {
  const std::vector<double> all = distributed::gather(own);
  return *std::max_element(all.begin(), all.end());
}

/// A product with one B. If A is a batch, it is made and checked as one tall matrix.
class Sharded {
 public:
  Sharded(const Problem& problem, std::uint64_t seed, const std::array<Sharding, 3>& shardings,
          bool has_relu)
      : problem_(problem),
        seed_(seed),
        has_relu_(has_relu),
        a_(make_array_from_callback(
            problem.batch > 1 ? Dims{problem.batch, problem.m, problem.k}
                              : Dims{problem.m, problem.k},
            shardings[0],
            [&](const Region& region) {
              return random_part(seed_, problem.dtype, as_matrix(region)).reshape(region.size);
            })),
        b_(make_array_from_callback({problem.k, problem.n}, shardings[1],
                                    std::bind_front(random_part, ~seed_, problem.dtype))),
        plain_(program(shardings[2], false)),
        timed_(has_relu ? program(shardings[2], true) : plain_) {}

  /// As long as it takes on the slowest rank.
  double call() {
    result_.reset();
    distributed::gather(0);
    const distributed::MpiNetwork* network = distributed::network();
    const auto counters = [&] {
      return network != nullptr ? std::pair(network->waiting_seconds(), network->received_bytes())
                                : std::pair(0.0, 0.0);
    };
    const auto before = counters();
    const double seconds =
        measure::seconds_of([&] { result_ = timed_({a_, b_})[0].block_until_ready(); });
    waits_.push_back(counters().first - before.first);
    received_bytes_ = counters().second - before.second;
    return highest(seconds);
  }

  std::vector<RankUse> use_by_rank() const {
    rusage usage = {};
    getrusage(RUSAGE_SELF, &usage);
    const std::vector<double> bytes = distributed::gather(received_bytes_);
    const std::vector<double> seconds = distributed::gather(measure::median(waits_));
    const std::vector<double> peaks =
        distributed::gather(1024 * static_cast<double>(usage.ru_maxrss));
    std::vector<RankUse> uses;
    for (size_t rank = 0; rank < bytes.size(); ++rank)
      uses.push_back({bytes[rank], seconds[rank], peaks[rank]});
    return uses;
  }

  /// What is wrong with the last result, on any rank.
  std::optional<std::string> check() const {
    const std::vector<Shard> timed = result_->addressable_shards();
    const std::vector<Shard> plain = has_relu_ ? plain_({a_, b_})[0].addressable_shards() : timed;
    std::optional<std::string> fault;
    for (size_t i = 0; i < plain.size() && !fault; ++i) {
      fault = fault_in(plain[i]);
      if (!fault && has_relu_ && !is_relu_of(timed[i].data, plain[i].data))
        fault = "the fused relu differs from relu of the product";
    }
    return highest(fault ? 1 : 0) > 0
               ? std::optional(fault.value_or("wrong result on another rank"))
               : std::nullopt;
  }

 private:
  Jitted program(const Sharding& result, bool has_relu) const {
    const Options options = {.precision = problem_.precision,
                             .preferred_element_type = problem_.result()};
    return jit(
        [=](const meshmul::Arrays& x) {
          const Array product = matmul(x[0], x[1], options);
          return meshmul::Arrays{has_relu ? relu(product) : product};
        },
        {.out_shardings = {result}});
  }

  Region as_matrix(const Region& region) const {
    if (region.size.size() == 2) return region;
    return {{region.start[0] * problem_.m, region.start[2]},
            {region.size[0] * problem_.m, region.size[2]}};
  }

  /// A band of rows at a time, to need little memory.
  std::optional<std::string> fault_in(const Shard& shard) const {
    constexpr int64_t band = 4096;
    const Region region = as_matrix(shard.index);
    if (volume(region) == 0) return std::nullopt;
    const Array c = shard.data.on_host();
    const Array b =
        random_part(~seed_, problem_.dtype, {{0, region.start[1]}, {problem_.k, region.size[1]}});
    for (int64_t row = 0; row < region.size[0]; row += band) {
      Problem part = problem_;
      std::tie(part.batch, part.m, part.n) =
          std::tuple(1, std::min(band, region.size[0] - row), region.size[1]);
      const Array a =
          random_part(seed_, problem_.dtype, {{region.start[0] + row, 0}, {part.m, part.k}});
      void* rows = static_cast<std::byte*>(const_cast<void*>(c.view().data())) +
                   row * part.n * itemsize(c.dtype());
      if (auto fault = measure::check_product(
              geometry_of(part).contraction, {a.view().data(), b.view().data(), rows}, seed_ + row))
        return concat(*fault, ", on ", shard.device);
    }
    return std::nullopt;
  }

  static bool is_relu_of(const Array& fused, const Array& plain) {
    const Jitted error = jit([](const meshmul::Arrays& x) {
      const Array difference = relu(x[0]) - x[1];
      return meshmul::Arrays{max(maximum(difference, -difference)) /
                             (max(maximum(x[0], -x[0])) + 1)};
    });
    return plain.size() == 0 || error({plain, fused})[0].to_vector<double>()[0] < 1e-5;
  }

  Problem problem_;
  std::uint64_t seed_;
  bool has_relu_;
  Array a_, b_;
  Jitted plain_, timed_;
  std::optional<Array> result_;
  std::vector<double> waits_;
  double received_bytes_ = 0;
};

/// Throws unless this process has room for its devices' shares, each of which is `share`.
void check_shares_fit(Problem share, const std::vector<Device>& devices) {
  const auto own = std::find_if(devices.begin(), devices.end(), is_addressable);
  if (own == devices.end()) return;
  share.device = *own;
  check_fits(share, 2 + (own->uses_host_cores()
                             ? static_cast<int>(std::count_if(own, devices.end(), is_addressable))
                             : 0));
}

}  // namespace

void check_batch_fits(const std::vector<Device>& devices, const BatchSettings& settings) {
  const int64_t size = settings.size;
  check_shares_fit({.m = size,
                    .n = size,
                    .k = size,
                    .batch = ceil_div(settings.batch, std::max<int64_t>(std::ssize(devices), 1)),
                    .dtype = settings.dtype},
                   devices);
}

Row run_sharded_batch(const std::vector<Device>& devices, const BatchSettings& settings) {
  if (settings.iterations < 1)
    throw ValueError(concat("iterations must be at least 1, not ", settings.iterations));
  const Mesh mesh(devices, {std::ssize(devices)}, {"batch"});
  check_batch_fits(devices, settings);
  const int64_t size = settings.size;
  Row row = {"meshmul",
             "sharded",
             "meshmul",
             {.m = size,
              .n = size,
              .k = size,
              .batch = settings.batch,
              .dtype = settings.dtype,
              .device = devices[0]}};
  const NamedSharding split(mesh, {"batch"});
  Sharded product(row.problem, settings.seed, {split, replicated(mesh), split}, settings.relu);
  row.first_call_seconds = product.call();
  row.failure = product.check();
  while (!row.failure && std::ssize(row.samples) < settings.iterations) {
    row.samples.push_back(product.call());
    if (highest(settings.on_iteration && !settings.on_iteration(row.samples.back()) ? 1 : 0) > 0)
      break;
  }
  if (!row.failure) row.failure = product.check();
  if (row.failure) row.samples.clear();
  return row;
}

ShardedRun run_sharded_product(const Mesh& mesh, const Problem& problem, const Settings& settings) {
  if (mesh.shape().size() != 2)
    throw ValueError(concat("a sharded product needs a mesh with two axes, not ", mesh.shape()));
  if (problem.batch != 1 || problem.trans_a || problem.trans_b || !problem.spec.empty())
    throw ValueError("a sharded product takes no batch, transposes or einsum");
  check_settings(settings);
  Problem share = problem;
  std::tie(share.m, share.n) =
      std::pair(ceil_div(problem.m, mesh.shape()[0]), ceil_div(problem.n, mesh.shape()[1]));
  check_shares_fit(share, mesh.devices());
  const NamedSharding split(mesh, {mesh.axis_names()[0], mesh.axis_names()[1]});
  Sharded product(problem, settings.seed, {split, split, split}, false);
  Row row = {"meshmul", "sharded", "meshmul", problem};
  row.first_call_seconds = product.call();
  for (int i = 0; i < settings.warmup; ++i) product.call();
  for (int round = 0; round < settings.rounds; ++round) {
    double seconds = 0;
    for (int i = 0; i < settings.iters; ++i) seconds += product.call();
    row.samples.push_back(seconds / settings.iters);
  }
  // Checking takes more memory than multiplying, so it comes after the reading.
  std::vector<RankUse> ranks = product.use_by_rank();
  row.failure = product.check();
  if (row.failure) row.samples.clear();
  return {std::move(row), std::move(ranks)};
}

}  // namespace meshmul::bench
