// Trains a small network on a 2x2 mesh: the batch split one way, and the hidden units the other.
#include <iostream>
#include <meshmul/meshmul.hpp>
#include <random>

namespace mm = meshmul;

namespace {

mm::Array random_matrix(std::int64_t rows, std::int64_t columns, float deviation) {
  static std::mt19937 engine;  // NOLINT(bugprone-random-generator-seed): the same on every run
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(rows * columns);
  for (float& value : values) value = normal(engine);
  return {{rows, columns}, values};
}

// Both take the two weights, the inputs and the targets.

mm::Arrays loss(const mm::Arrays& in) {
  const mm::Array error = mm::matmul(mm::tanh(mm::matmul(in[2], in[0])), in[1]) - in[3];
  return {mm::mean(error * error)};
}

mm::Arrays step(const mm::Arrays& in) {
  const mm::Arrays out = mm::value_and_grad(loss, {0, 1})(in);
  return {in[0] - 0.1 * out[1], in[1] - 0.1 * out[2], out[0]};
}

}  // namespace

int main() {
  mm::set_cpu_devices(4);
  const mm::Mesh mesh = mm::make_mesh({2, 2}, {"data", "model"});
  const mm::NamedSharding by_columns(mesh, {std::nullopt, "model"});
  const mm::NamedSharding by_rows(mesh, {"model"});

  const mm::Array x = mm::device_put(random_matrix(256, 8, 1), mm::NamedSharding(mesh, {"data"}));
  const mm::Array y = mm::sin(mm::matmul(x, random_matrix(8, 2, 0.3F)));
  mm::Arrays state = {mm::device_put(random_matrix(8, 64, 0.2F), by_columns),
                      mm::device_put(random_matrix(64, 2, 0.2F), by_rows)};

  // Each step's new weights take over the memory of the old.
  const mm::Jitted train = mm::jit(
      step, {.out_shardings = {by_columns, by_rows, mm::Format()}, .donate_argnums = {0, 1}});
  for (int number = 0; number <= 300; ++number) {
    state = train({state[0], state[1], x, y});
    if (number % 100 == 0)
      std::cout << "step " << number << ": loss " << state[2].to_vector<float>()[0] << '\n';
  }
}
