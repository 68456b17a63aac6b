#include "vendor.h"

enum { WIDTH = 64 };

/* One row of up to WIDTH columns, whose sums stay in registers. */
static inline void strip(const float *a, const float *b, float *c, int width, int64_t n, int64_t k) {
  float sums[WIDTH] = {0};
  for (int64_t r = 0; r < k; r++)
    for (int j = 0; j < width; j++) sums[j] += a[r] * b[r * n + j];
  for (int j = 0; j < width; j++) c[j] = sums[j];
}

void vendor_sgemm(const float *a, const float *b, float *c, int64_t m, int64_t n, int64_t k) {
  for (int64_t j = 0; j < n; j += WIDTH)
    for (int64_t i = 0; i < m; i++)
      if (n - j >= WIDTH) strip(a + i * k, b + j, c + i * n + j, WIDTH, n, k);
      else strip(a + i * k, b + j, c + i * n + j, n - j, n, k);
}
