#pragma once

#include "compile/compiler.hpp"
#include "runtime/state.hpp"

namespace meshmul {

/// A compiled program. It never changes, so many threads may run it at once.
class Executable {
 public:
  explicit Executable(const compile::Request& request) : plan_(compile::compile(request)) {}

  const compile::Plan& plan() const { return plan_; }

  /// Each argument that is used has its port's format already, and no output shares a view. The
  /// memory of a consumed one is overwritten only if nothing else holds it.
  Arrays run(std::span<const Operand> arguments) const;

 private:
  Buffers allocate_outputs(std::span<const Operand> arguments) const;

  compile::Plan plan_;
};

}  // namespace meshmul
