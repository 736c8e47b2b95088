// A small BLAS to race against. RIVAL_FAULT makes it "wrong" or "idle", or makes it "crash".
#include <cstdint>
#include <cstdlib>
#include <string_view>

extern "C" const char* openblas_get_config() { return "OpenBLAS 0.0.1 for tests"; }
extern "C" const char* openblas_get_corename() { return "Prescott"; }

extern "C" void cblas_sgemm(int /*layout*/, int trans_a, int trans_b, int m, int n, int k,
                            float /*alpha*/, const float* a, int lda, const float* b, int ldb,
                            float /*beta*/, float* c, int ldc) {
  constexpr int plain = 111;
  const char* variable = std::getenv("RIVAL_FAULT");
  const std::string_view fault = variable != nullptr ? variable : "";
  if (fault == "crash") std::abort();
  if (fault == "idle") return;
  for (std::int64_t i = 0; i < m; ++i) {
    for (std::int64_t j = 0; j < n; ++j) {
      float sum = 0;
      for (std::int64_t p = fault == "wrong" ? 1 : 0; p < k; ++p) {
        sum += a[trans_a == plain ? i * lda + p : p * lda + i] *
               b[trans_b == plain ? p * ldb + j : j * ldb + p];
      }
      c[i * ldc + j] = sum;
    }
  }
}
