#include "backends/reference/expressions.hpp"

#include <cmath>
#include <numbers>

#include "backends/reference/reference_device.hpp"
#include "base/dtypes.hpp"

namespace meshmul::reference {
namespace {

using Complex = std::complex<long double>;

template <class T>
T arithmetic(Op op, T x, T y) {
  switch (op) {
    case Op::negate: return -x;
    case Op::tanh: return std::tanh(x);
    case Op::exp: return std::exp(x);
    case Op::sin: return std::sin(x);
    case Op::cos: return std::cos(x);
    case Op::add: return x + y;
    case Op::subtract: return x - y;
    case Op::multiply: return x * y;
    case Op::divide: return x / y;
    case Op::equal: return x == y ? 1 : 0;
    case Op::mask: return y != T(0) ? x : T(0);
    default: return x;
  }
}

long double real_arithmetic(Op op, long double x, long double y) {
  switch (op) {
    case Op::relu: return x < 0 ? 0 : x;
    case Op::gelu:
      return x *
             (1 + std::tanh(std::sqrt(2 / std::numbers::pi_v<long double>) *
                            (x + 0.044715L * x * x * x))) /
             2;
    case Op::erf: return std::erf(x);
    case Op::maximum: return std::isnan(x) || std::isnan(y) ? NAN : std::max(x, y);
    case Op::greater: return x > y ? 1 : 0;
    default: return arithmetic(op, x, y);
  }
}

}  // namespace

Complex evaluate(const Expression& expression, const std::vector<Complex>& inputs) {
  std::vector<Complex> values;
  for (const Term& term : expression.terms) {
    Complex value = term.op == Op::input ? inputs[term.x] : values[term.x];
    const Complex y = is_binary(term.op) ? values[term.y] : 0;
    if (is_complex(term.type)) {
      value = term.op == Op::conjugate ? std::conj(value) : arithmetic(term.op, value, y);
    } else if (term.op != Op::convert) {
      value = real_arithmetic(term.op, value.real(), y.real());
    }
    alignas(16) std::byte element[16];
    if (term.op == Op::convert && is_inexact(expression.terms[term.x].type)) {
      store(term.type, element, 0, value);
      value = load(term.type, element, 0);
    } else if (!is_inexact(term.type)) {
      visit_dtype(term.type, [&]<class T>(T) {
        value = convert_element<double>(convert_element<T>(static_cast<int64_t>(value.real())));
      });
    }
    values.push_back(value);
  }
  return values.back();
}

}  // namespace meshmul::reference
