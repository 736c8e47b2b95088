// jit, meshes and the transformations from C++. The Python tests go through the same code in depth.
#include <gtest/gtest.h>

#include <atomic>
#include <meshmul/meshmul.hpp>
#include <thread>

namespace meshmul {
namespace {

using Floats = std::vector<float>;

Array matrix() { return {{3, 2}, Floats{1, 2, 3, 4, 5, 6}}; }

TEST(Programs, AnySplitOfAProductGivesTheSameAnswer) {
  set_cpu_devices(4);
  const Mesh mesh = make_mesh({2, 2}, {"x", "y"});
  const std::vector<PartitionSpec> specs = {{},         {"x"},        {std::nullopt, "y"},
                                            {"y", "x"}, {{"y", "x"}}, {std::nullopt, {"x", "y"}}};
  for (const PartitionSpec& out : specs) {
    const Jitted layer = jit(
        [](const Arrays& x) {
          return Arrays{relu(matmul(x[0], x[1]) - 40), max(x[0], Dims{1}, true)};
        },
        {.out_shardings = {Format(Layout({1, 0}, {{2, 3}}), NamedSharding(mesh, out))}});
    for (const PartitionSpec& lhs : specs) {
      for (const PartitionSpec& rhs : specs) {
        const Arrays results = layer({device_put(matrix().transpose(), NamedSharding(mesh, lhs)),
                                      device_put(matrix(), NamedSharding(mesh, rhs))});
        ASSERT_EQ(results[0].to_vector<float>(), Floats({0, 4, 4, 16}));
        ASSERT_EQ(results[1].to_vector<float>(), Floats({5, 6}));
      }
    }
  }
}

TEST(Programs, TransformationsNest) {
  set_cpu_devices(4);
  const Function cubes = [](const Arrays& x) { return Arrays{sum(x[0] * x[0] * x[0])}; };
  EXPECT_EQ(pmap(grad(cubes))({matrix()})[0].to_vector<float>(), Floats({3, 12, 27, 48, 75, 108}));
  EXPECT_EQ(vmap(vmap(grad(grad(jit(cubes)))), {1})({matrix()})[0].to_vector<float>(),
            Floats({6, 18, 30, 12, 24, 36}));
  EXPECT_EQ(vjp(cubes, {matrix()}).pullback({Array::weak(2)})[0].to_vector<float>()[1], 24);
}

TEST(Programs, ADonatedArrayIsDeleted) {
  const Array x = matrix();
  const void* memory = x.view().data();
  const Array result = jit([](const Arrays& values) { return Arrays{values[0] * 2}; },
                           {.donate_argnums = {0}})({x})[0];
  EXPECT_EQ(result.view().data(), memory);
  EXPECT_EQ(result.to_vector<float>()[5], 12);
  EXPECT_THROW(x.view(), ValueError);
}

TEST(Threads, ShareCompiledPrograms) {
  const Jitted twice = jit([](const Arrays& x) { return Arrays{x[0] * 2}; });
  std::atomic<int> right = 0;
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int i = 0; i < 8; ++i) {
    threads.emplace_back([&, i] {
      for (int n = 1; n <= 20; ++n)
        right += sum(twice({ones({n}) + i})[0]).to_vector<int>()[0] == 2 * n * (i + 1) ? 1 : 0;
    });
  }
  threads.clear();
  EXPECT_EQ(right, 160);
}

}  // namespace
}  // namespace meshmul
