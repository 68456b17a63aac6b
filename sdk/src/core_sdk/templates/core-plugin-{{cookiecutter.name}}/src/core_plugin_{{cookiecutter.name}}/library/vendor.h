#include <stdint.h>

/* c[m][n] = a[m][k] times b[k][n], all row-major. */
void vendor_sgemm(const float *a, const float *b, float *c, int64_t m, int64_t n, int64_t k);
