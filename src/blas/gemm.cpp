// The gemm routines of the Fortran BLAS and of CBLAS, with 32-bit integers.
#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <complex>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "base/per_thread.hpp"
#include "meshmul/meshmul.hpp"

// Defined by the program or by a BLAS behind us, if by anyone.
extern "C" {
[[gnu::weak]] MESHMUL_API void xerbla_(const char* routine, const int* position,
                                       std::size_t routine_length);
[[gnu::weak]] MESHMUL_API void cblas_xerbla(int position, const char* routine, const char* format,
                                            ...);
}

namespace {

using meshmul::ConstView;
using meshmul::Dims;
using meshmul::Plan;

// CBLAS's own numbers.
constexpr int row_major = 101, column_major = 102;
constexpr int no_transpose = 111, transpose = 112, conjugate_transpose = 113;

struct Factor {
  const void* data;
  int operation;
  int leading;

  bool is_known() const { return operation >= no_transpose && operation <= conjugate_transpose; }
  bool is_transposed() const { return operation != no_transpose; }
  bool holds(int rows, int columns) const {
    return leading >= std::max(1, is_transposed() ? columns : rows);
  }
};

/// A call in column-major terms.
struct Gemm {
  meshmul::DType type;
  int m, n, k;
  Factor a, b;
  void* c;
  int c_leading;
  meshmul::Scaling scaling;

  /// The position of the first bad argument in the Fortran routine, or 0.
  int bad_position() const {
    if (!a.is_known()) return 1;
    if (!b.is_known()) return 2;
    if (m < 0) return 3;
    if (n < 0) return 4;
    if (k < 0) return 5;
    if (!a.holds(m, k)) return 8;
    if (!b.holds(k, n)) return 10;
    return c_leading < std::max(1, m) ? 13 : 0;
  }

  /// As the transposed product, whose result is row-major.
  Plan make_plan(int depth) const {
    const auto transposed = [&](const Factor& x, int rows, int columns) {
      return ConstView(x.data, type, {columns, rows},
                       x.is_transposed() ? Dims{1, x.leading} : Dims{x.leading, 1});
    };
    return Plan::matmul(transposed(b, depth, n), transposed(a, m, depth),
                        ConstView(c, type, {n, m}, {c_leading, 1}),
                        {.conjugate_lhs = b.operation == conjugate_transpose,
                         .conjugate_rhs = a.operation == conjugate_transpose});
  }

  /// From this thread's recent plans: making the views alone takes longer than a small product.
  const Plan& plan() const {
    using Key = std::array<int, 7>;
    struct Entry {
      Key key = {};
      std::optional<Plan> plan;
    };
    const int depth = scaling.alpha == 0.0 ? 0 : k;  // then A and B need not exist
    const Key key = {m,
                     n,
                     depth,
                     a.leading,
                     b.leading,
                     c_leading,
                     static_cast<int>(type) << 16 | a.operation << 8 | b.operation};
    std::uint64_t hash = 0;
    for (const int word : key) hash = std::rotl(hash, 9) + word;
    auto& entries = meshmul::per_thread<std::array<Entry, 1024>>();
    Entry& entry = entries[(hash * 0x9e3779b97f4a7c15 >> 32) % entries.size()];
    if (entry.key != key) entry = {key, make_plan(depth)};
    return *entry.plan;
  }

  void run(const char* routine) const noexcept {
    if (m == 0 || n == 0) return;
    try {
      plan().run(b.data, a.data, c, scaling);
    } catch (const std::exception& error) {
      // The BLAS has no way to report this, and going on would leave a wrong result.
      std::fprintf(stderr, "meshmul: %s failed: %s\n", routine, error.what());
      std::exit(EXIT_FAILURE);
    }
  }
};

void report_alone(const char* routine, int position) {
  std::fprintf(stderr, "meshmul: argument %d of %s has an illegal value\n", position, routine);
}

int operation_for(char letter) {
  switch (std::toupper(static_cast<unsigned char>(letter))) {
    case 'N': return no_transpose;
    case 'T': return transpose;
    case 'C': return conjugate_transpose;
    default: return 0;
  }
}

void call_from_fortran(const char* routine, const Gemm& gemm) {
  const int position = gemm.bad_position();
  if (position == 0) return gemm.run(routine);
  if (xerbla_ == nullptr) return report_alone(routine, position);
  xerbla_(routine, &position, std::strlen(routine));
}

void call_from_c(const char* routine, int layout, Gemm gemm) {
  int position = 0;
  if (layout != row_major && layout != column_major) {
    position = 1;
  } else if (!gemm.a.is_known() || !gemm.b.is_known()) {
    position = gemm.bad_position() + 1;
  } else {
    // As in the reference CBLAS, the other positions are those after this exchange.
    if (layout == row_major) {
      std::swap(gemm.a, gemm.b);
      std::swap(gemm.m, gemm.n);
    }
    if (gemm.bad_position() == 0) return gemm.run(routine);
    position = gemm.bad_position() + 1;
  }
  if (cblas_xerbla == nullptr) return report_alone(routine, position);
  cblas_xerbla(position, routine, "");
}

template <class T>
T value_of(T factor) {
  return factor;
}

template <class T>
T value_of(const void* factor) {
  return *static_cast<const T*>(factor);
}

}  // namespace

// CBLAS passes real factors by value, and complex ones by address.
#define MESHMUL_DEFINE_GEMM(letter, fortran_name, Type, CFactor)                               \
  extern "C" MESHMUL_API void letter##gemm_(                                                   \
      const char* trans_a, const char* trans_b, const int* m, const int* n, const int* k,      \
      const void* alpha, const void* a, const int* lda, const void* b, const int* ldb,         \
      const void* beta, void* c, const int* ldc) {                                             \
    call_from_fortran(fortran_name, {meshmul::dtype_of<Type>,                                  \
                                     *m,                                                       \
                                     *n,                                                       \
                                     *k,                                                       \
                                     {a, operation_for(*trans_a), *lda},                       \
                                     {b, operation_for(*trans_b), *ldb},                       \
                                     c,                                                        \
                                     *ldc,                                                     \
                                     {value_of<Type>(alpha), value_of<Type>(beta)}});          \
  }                                                                                            \
  extern "C" MESHMUL_API void cblas_##letter##gemm(                                            \
      int layout, int trans_a, int trans_b, int m, int n, int k, CFactor alpha, const void* a, \
      int lda, const void* b, int ldb, CFactor beta, void* c, int ldc) {                       \
    call_from_c("cblas_" #letter "gemm", layout,                                               \
                {meshmul::dtype_of<Type>,                                                      \
                 m,                                                                            \
                 n,                                                                            \
                 k,                                                                            \
                 {a, trans_a, lda},                                                            \
                 {b, trans_b, ldb},                                                            \
                 c,                                                                            \
                 ldc,                                                                          \
                 {value_of<Type>(alpha), value_of<Type>(beta)}});                              \
  }

MESHMUL_DEFINE_GEMM(s, "SGEMM ", float, float)
MESHMUL_DEFINE_GEMM(d, "DGEMM ", double, double)
MESHMUL_DEFINE_GEMM(c, "CGEMM ", std::complex<float>, const void*)
MESHMUL_DEFINE_GEMM(z, "ZGEMM ", std::complex<double>, const void*)
