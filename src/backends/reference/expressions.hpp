#pragma once

#include <complex>

#include "contraction/expression.hpp"

namespace meshmul::reference {

/// One element of an expression, in long double. Integers must stay below 2^53.
std::complex<long double> evaluate(const Expression& expression,
                                   const std::vector<std::complex<long double>>& inputs);

}  // namespace meshmul::reference
