/* cblas_sgemm for a few rows against a large weight matrix, which is what decoding does.
 *
 * OpenBLAS repacks the weights on every call, so each token reads them twice and writes them
 * once. This reads them once, for all rows. Every other shape goes to OpenBLAS.
 */
#include <omp.h>
#include <stddef.h>

enum { ROW_MAJOR = 101, NO_TRANS = 111, TRANS = 112 };
enum { MAX_ROWS = 32, LANES = 8, COLUMNS = 4, ROWS = 3, MAX_THREADS = 16 };

typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));
typedef void sgemm(int, int, int, int, int, int, float, const float *, int, const float *, int,
                   float, float *, int);
typedef void sgemv(int, int, int, int, float, const float *, int, const float *, int, float,
                   float *, int);

static sgemm *blas_sgemm;
static sgemv *blas_sgemv;

void use_blas(sgemm *gemm, sgemv *gemv) {
  blas_sgemm = gemm;
  blas_sgemv = gemv;
}

/* Inlined with constant sizes, so that the sums stay in registers. Each sum is added up in the
 * same order whatever the number of rows: a drafted token scores as a decoded one does. */
static inline __attribute__((always_inline)) void tile(
    int rows, int depth, float alpha, const float *a, size_t lda, const float *b, size_t ldb,
    float *c, size_t ldc) {
  lanes sums[ROWS][COLUMNS] = {0};
  for (int k = 0; k < depth; k += LANES) {
    for (int n = 0; n < COLUMNS; n++) {
      __builtin_prefetch(b + (n + COLUMNS) * ldb + k);
      lanes weights = *(const lanes *)(b + n * ldb + k);
      for (int m = 0; m < rows; m++) sums[m][n] += weights * *(const lanes *)(a + m * lda + k);
    }
  }
  for (int m = 0; m < rows; m++) {
    for (int n = 0; n < COLUMNS; n++) {
      lanes s = sums[m][n];
      c[m * ldc + n] = alpha * (((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7])));
    }
  }
}

static inline __attribute__((always_inline)) void strip(
    int rows, int depth, float alpha, const float *a, size_t lda, const float *b, size_t ldb,
    float *c, size_t ldc) {
  int m = 0;
  for (; m + ROWS <= rows; m += ROWS)
    tile(ROWS, depth, alpha, a + m * lda, lda, b, ldb, c + m * ldc, ldc);
  if (rows - m == 2) tile(2, depth, alpha, a + m * lda, lda, b, ldb, c + m * ldc, ldc);
  if (rows - m == 1) tile(1, depth, alpha, a + m * lda, lda, b, ldb, c + m * ldc, ldc);
}

/* MLX schedules the graph on a thread of its own while this runs. Taking its core doubles the
 * time of a small product, so only large ones use every core. */
static int threads_for(size_t products) {
  int cores = omp_get_max_threads() < MAX_THREADS ? omp_get_max_threads() : MAX_THREADS;
  if (products < 1 << 16 || cores == 1) return 1;
  return products < 1 << 22 ? cores - 1 : cores;
}

void cblas_sgemm(int order, int trans_a, int trans_b, int rows, int columns, int depth,
                 float alpha, const float *a, int lda, const float *b, int ldb, float beta,
                 float *c, int ldc) {
  int plain = order == ROW_MAJOR && trans_a == NO_TRANS && beta == 0 && depth > 0;
  if (plain && trans_b == TRANS && rows <= MAX_ROWS && columns >= COLUMNS && depth % LANES == 0) {
    int last = columns - COLUMNS;
#pragma omp parallel for num_threads(threads_for((size_t)rows * columns * depth))
    for (int n = 0; n <= last; n += COLUMNS)
      strip(rows, depth, alpha, a, lda, b + (size_t)n * ldb, ldb, c + n, ldc);
    /* Overlapping, since the compiler may round a narrower strip differently. */
    if (columns % COLUMNS)
      strip(rows, depth, alpha, a, lda, b + (size_t)last * ldb, ldb, c + last, ldc);
  } else if (plain && trans_b == NO_TRANS && rows == 1) {
    blas_sgemv(ROW_MAJOR, TRANS, depth, columns, alpha, b, ldb, a, 1, 0, c, 1);
  } else {
    blas_sgemm(order, trans_a, trans_b, rows, columns, depth, alpha, a, lda, b, ldb, beta, c, ldc);
  }
}
