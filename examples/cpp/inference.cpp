// A layer whose weight is packed once, in the layout that its kernel reads.
#include <iostream>
#include <meshmul/meshmul.hpp>

namespace mm = meshmul;

int main() {
  const mm::Array x = mm::ones({16, 256});
  const mm::Array stored = mm::ones({1024, 256}) * 0.5;

  // AUTO leaves the weight's layout to the compiler, which then reports its choice.
  const mm::Jitted layer = mm::jit(
      [](const mm::Arrays& in) {
        return mm::Arrays{mm::relu(mm::matmul(in[0], in[1].transpose()) + 1)};
      },
      {.in_shardings = {mm::Format(), mm::Format(mm::Layout::AUTO)}});
  const mm::Compiled compiled = layer.lower({x, stored}).compile();
  const mm::Array weight = mm::device_put(stored, compiled.input_formats()[1]);

  std::cout << compiled.explain() << "first result "
            << compiled({x, weight})[0].to_vector<float>()[0] << '\n';
}
