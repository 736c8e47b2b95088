// Three ways to multiply: arrays, views of your own memory, and a plan.
#include <iostream>
#include <meshmul/meshmul.hpp>
#include <vector>

namespace mm = meshmul;

namespace {

void print(const std::vector<float>& values) {
  for (std::size_t i = 0; i < values.size(); ++i) std::cout << (i > 0 ? " " : "") << values[i];
  std::cout << '\n';
}

}  // namespace

int main() {
  const std::vector<float> values = {1, 2, 3, 4, 5, 6};

  // Arrays own their memory, and never change.
  const mm::Array a({2, 3}, values);
  const mm::Array b({3, 2}, values);
  print(mm::matmul(a, b).to_vector<float>());

  // Views are read and written in place: c = 2 * a * b.
  std::vector<float> c(4);
  const mm::ConstView x(values.data(), {2, 3});
  const mm::View out(c.data(), {2, 2});
  mm::matmul(x, b, out, {.alpha = 2, .beta = 0});
  print(c);

  // A plan is checked and prepared once, and then runs on any arrays that lie the same way.
  const mm::Plan plan = mm::Plan::einsum("ik,jk->ij", x, x, out);
  plan.run(values.data(), values.data(), c.data());
  print(c);
}
