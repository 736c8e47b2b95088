// libxsmm's generated kernels, as a rival for `meshmul bench --blas` and for race.py. It is
// column-major, so the operands trade places. docs/performance.md says how to build this.
#include <libxsmm.h>

#include <cstdint>

namespace {

libxsmm_gemmfunction kernel_for(int m, int n, int k, int lda, int ldb, int ldc,
                                libxsmm_bitfield flags) {
  constexpr auto f32 = LIBXSMM_DATATYPE_F32;
  return libxsmm_dispatch_gemm(
      libxsmm_create_gemm_shape(n, m, k, ldb, lda, ldc, f32, f32, f32, f32),
      flags | LIBXSMM_GEMM_FLAG_BETA_0, LIBXSMM_GEMM_PREFETCH_NONE);
}

void run(libxsmm_gemmfunction kernel, float* a, float* b, float* c) {
  libxsmm_gemm_param arguments;
  arguments.a.primary = b;
  arguments.b.primary = a;
  arguments.c.primary = c;
  kernel(&arguments);
}

}  // namespace

/// Only for row-major arrays, alpha 1 and beta 0.
extern "C" void cblas_sgemm(int /*order*/, int transposes_a, int transposes_b, int m, int n, int k,
                            float /*alpha*/, float* a, int lda, float* b, int ldb, float /*beta*/,
                            float* c, int ldc) {
  constexpr int plain = 111;
  run(kernel_for(m, n, k, lda, ldb, ldc,
                 (transposes_a != plain ? LIBXSMM_GEMM_FLAG_TRANS_B : 0) |
                     (transposes_b != plain ? LIBXSMM_GEMM_FLAG_TRANS_A : 0)),
      a, b, c);
}

extern "C" void multiply_batch(int count, int m, int n, int k, float* a, float* b, float* c) {
  const libxsmm_gemmfunction kernel = kernel_for(m, n, k, k, n, n, 0);
#pragma omp parallel for
  for (std::int64_t i = 0; i < count; ++i) run(kernel, a + i * m * k, b + i * k * n, c + i * m * n);
}
