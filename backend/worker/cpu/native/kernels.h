// Float32 arithmetic on all cores. Nothing here knows MLX: operations.cpp joins the two.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace kernels {

// Calls `task` with each number below `count`. A call from within a task runs on that task's
// thread.
void in_parallel(int count, const std::function<void(int)>& task);
// How many threads share work of this many multiplications.
int threads_for(size_t multiplications);

// c = alpha a bᵀ + beta c, or with b as it is. All are row-major, and `lda` is a's row stride.
struct Product {
  bool a_transposed, b_transposed;
  int rows, columns, depth;
  float alpha;
  const float* a;
  size_t lda;
  const float* b;
  size_t ldb;
  float beta;
  float* c;
  size_t ldc;
};
// With all threads, and with the caller's alone.
void multiply(const Product& product);
void multiply_here(const Product& product);

// MLX's affine format: a row is a little-endian stream of `bits` for each weight, and each group of
// weights has a scale and a bias.
struct Quantized {
  const uint32_t* words;
  const float *scales, *biases;
  int bits, group, rows, depth;
};
// out = x weightsᵀ
void multiply_quantized(const float* x, int rows, const Quantized& weights, float* out);

// Batch, head, token, and a last axis. A stride of 0 repeats an axis.
template <typename T>
struct Heads {
  T* data = nullptr;
  int64_t strides[4] = {};

  T* at(int batch, int head, int token) const {
    return data + batch * strides[0] + head * strides[1] + token * strides[2];
  }
};

struct Attention {
  int batch, heads, kv_heads, queries, keys, key_size, value_size;
  float scale;
  bool causal;
  Heads<const float> q, k, v;
  // At most one of these masks has data.
  Heads<const bool> allowed;
  Heads<const float> added;
  // For each head, a score that takes a share of the attention and has no value. Or null.
  const float* sinks;
  Heads<float> out;
};
void attend(const Attention& attention);

struct Rotation {
  int batch, heads, tokens, size, rotated;
  bool neighbours;
  float scale;
  // One for each pair of rotated values, and one for each row of the batch.
  const float* inverse_frequencies;
  const int* offsets;
  Heads<const float> in;
  Heads<float> out;
};
void rotate(const Rotation& rotation);

// `weight` may be null.
void normalize(const float* x, size_t rows, int size, const float* weight, float eps, float* out);
void sigmoid(const float* x, size_t count, float* out);
float log_sum_exp(const float* x, int count);

}  // namespace kernels
