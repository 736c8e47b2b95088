#include "backends/cpu/copy.hpp"

#include <algorithm>

#include "backends/cpu/lines.hpp"
#include "backends/cpu/pool.hpp"
#include "backends/cpu/problem.hpp"
#include "backends/cpu/scratch.hpp"

namespace meshmul::cpu {
namespace {

/// Walks all the indices as one, in an order that keeps both arrays' lines in use.
class Copy final : public backend::Kernel {
 public:
  Copy(const KernelSets& sets, Map map)
      : a_size_(itemsize(map.a_type)),
        c_size_(itemsize(map.c_type)),
        convert_(sets, map.a_type, map.c_type),
        keep_(sets, map.c_type, map.c_type) {
    order_indices(map.indices, &Index::c, &Index::a, &Index::c);
    const Index flat = flatten(map.indices);
    count_ = flat.extent;
    a_ = flat.a.scaled(a_size_);
    c_ = flat.c.scaled(c_size_);
  }

  void launch(const backend::Arguments& arguments) const override {
    const auto* a = static_cast<const byte*>(arguments.a);
    auto* c = static_cast<byte*>(arguments.c);
    const auto cycles = static_cast<double>(count_);
    TaskQueue queue(ceil_div(count_, task_elements));
    run_together(count_ > task_elements ? threads_for(cycles) : 1, cycles, [&] {
      alignas(64) byte memory[line_elements * 40];
      Carver carver(memory);
      AxisTable from(a_, a_size_, line_elements, carver);
      AxisTable to(c_, c_size_, line_elements, carver);
      byte* line = carver.take(line_elements * c_size_);
      while (const auto number = queue.next()) {
        const Range task = Range{0, count_}.piece(*number * task_elements, task_elements);
        for (int64_t first = task.begin; first < task.end; first += line_elements) {
          const Window source = from.window(task.piece(first, line_elements));
          const Window target = to.window(task.piece(first, line_elements));
          const bool is_dense = target.axis.runs[0] == target.axis.count;
          convert_.gather(is_dense ? c + target.origin + target.axis.offsets[0] : line,
                          a + source.origin, source.axis);
          if (!is_dense) keep_.scatter(c + target.origin, target.axis, line);
        }
      }
    });
  }

  backend::Config config() const override { return {"copy", {}}; }

 private:
  static constexpr int64_t line_elements = 256;
  static constexpr int64_t task_elements = 64 << 10;

  int a_size_, c_size_;
  LineMover convert_, keep_;
  int64_t count_;
  IndexMap a_, c_;
};

}  // namespace

std::unique_ptr<backend::Kernel> prepare_copy(const KernelSets& sets, const Map& map) {
  return std::make_unique<Copy>(sets, map);
}

}  // namespace meshmul::cpu
