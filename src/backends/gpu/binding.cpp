#include "backends/gpu/binding.hpp"

#include <bit>

#include "backends/gpu/steps.hpp"
#include "base/dtypes.hpp"

namespace meshmul::gpu {
namespace {

void describe(std::vector<int64_t>& table, int array, DType type,
              std::initializer_list<IndexMap> maps) {
  int position = array * entry_size;
  table[position++] = static_cast<int>(type);
  for (const IndexMap& map : maps) {
    table[position++] = map.stride();
    table[position++] = map.is_linear() ? 0 : std::ssize(table);
    if (!map.is_linear()) table.push_back(std::ssize(map.levels()));
    for (const auto& level : map.levels()) table.insert(table.end(), {level.period, level.stride});
  }
}

int64_t bits_of(double factor, DType sum_type) {
  if (!is_inexact(sum_type)) return static_cast<int64_t>(factor);
  return real_type(sum_type) == DType::f32
             ? std::bit_cast<std::uint32_t>(static_cast<float>(factor))
             : std::bit_cast<int64_t>(factor);
}

/// Whether `load_run` can read the operand.
bool has_plain_runs(const Matrices& operand, DType sum_type, bool is_conjugate) {
  const bool is_loadable =
      operand.type == sum_type ||
      (sum_type == DType::f32 && (operand.type == DType::f16 || operand.type == DType::bf16)) ||
      (!is_inexact(sum_type) && (operand.type == DType::i8 || operand.type == DType::u8));
  return is_loadable && !(is_conjugate && is_complex(sum_type)) &&
         operand.is_plain(run_length * itemsize(operand.type));
}

Address address(const void* data) { return static_cast<Address>(const_cast<void*>(data)); }

}  // namespace

Binding::Binding(backend::Device& device, const Problem& problem, DType own_type)
    : sum_type_(problem.sum_type), extras_(static_cast<int>(problem.epilogue.extra_types.size())) {
  const auto& [batch, m, n, k] = std::tie(problem.batch, problem.m, problem.n, problem.k);
  std::vector<int64_t> table((first_extra + extras_) * entry_size);
  describe(table, array_a, problem.a_type, {batch.a, m.a, n.a, k.a});
  describe(table, array_b, problem.b_type, {batch.b, m.b, n.b, k.b});
  describe(table, array_c, problem.c_type, {batch.c, m.c, n.c});
  for (int i = 0; i < extras_; ++i) {
    const auto along = [&](const Index& index) {
      return i < std::ssize(index.extras) ? index.extras[i] : IndexMap();
    };
    describe(table, first_extra + i, problem.epilogue.extra_types[i],
             {along(batch), along(m), along(n)});
  }
  fixed_.first_step = static_cast<int>(table.size());
  for (const int64_t word : steps_of(problem.epilogue, own_type).words) table.push_back(word);
  fixed_.step_count = static_cast<int>(table.size()) - fixed_.first_step;
  table_ = device.allocate(table.size() * sizeof(int64_t));
  device.upload(table_->data(), table.data(), table.size() * sizeof(int64_t));

  fixed_.table = address(table_->data());
  fixed_.batches = batch.extent;
  fixed_.rows = m.extent;
  fixed_.columns = n.extent;
  fixed_.depth = k.extent;
  fixed_.slices = problem.slices;
  fixed_.slice_depth = problem.slice_depth;
  for (const int array : {array_a, array_b}) {
    const Matrices operand = array == array_a ? a_of(problem) : b_of(problem);
    const bool is_conjugate = array == array_a ? problem.conjugate_a : problem.conjugate_b;
    fixed_.is_along_depth[array] = operand.is_along_depth() ? 1 : 0;
    fixed_.is_plain[array] = has_plain_runs(operand, sum_type_, is_conjugate) ? 1 : 0;
    fixed_.is_conjugate[array] = is_conjugate ? 1 : 0;
  }
}

Arguments Binding::bind(const backend::Arguments& arguments) const {
  Arguments bound = fixed_;
  bound.arrays[array_a] = address(arguments.a);
  bound.arrays[array_b] = address(arguments.b);
  bound.arrays[array_c] = address(arguments.c);
  for (int i = 0; i < extras_; ++i) bound.arrays[first_extra + i] = address(arguments.extras[i]);
  const auto [alpha, beta] = arguments.scaling;
  bound.alpha[0] = bits_of(alpha.real(), sum_type_);
  bound.alpha[1] = bits_of(alpha.imag(), sum_type_);
  bound.beta[0] = bits_of(beta.real(), sum_type_);
  bound.beta[1] = bits_of(beta.imag(), sum_type_);
  bound.has_beta = beta != 0.0 ? 1 : 0;
  return bound;
}

}  // namespace meshmul::gpu
