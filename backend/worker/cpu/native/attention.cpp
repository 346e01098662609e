// Attention, a block of keys at a time, so that no table of all the scores is ever made.
//
// Each query keeps its highest score so far and the sum of its weights. When a block brings a
// higher score, the sum and the output so far are scaled down to match.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "kernels.h"
#include "lanes.h"

namespace kernels {
namespace {

constexpr int BLOCK_KEYS = 512, BLOCK_ROWS = 96, FEW_ROWS = 32;
// Smaller weights change no sum, and would make subnormal products, which some processors are slow
// at.
constexpr float NEGLIGIBLE = -60;

// The queries of all heads that share a KV head are the rows of one matrix, token by token.
struct Block {
  const Attention& a;
  int batch, kv_head, first_row, rows;

  int token(int row) const { return (first_row + row) / (a.heads / a.kv_heads); }
  int head(int row) const {
    int group = a.heads / a.kv_heads;
    return kv_head * group + (first_row + row) % group;
  }
  int visible_keys(int row) const {
    return a.causal ? a.keys - a.queries + token(row) + 1 : a.keys;
  }
};

// Also fills the row up to a whole number of lanes with scores that get no weight.
void mask(const Block& block, int row, int first_key, int count, float* scores) {
  const Attention& a = block.a;
  if (a.allowed.data) {
    const bool* allowed = a.allowed.at(block.batch, block.head(row), block.token(row));
    for (int key = 0; key < count; key++)
      scores[key] = allowed[(first_key + key) * a.allowed.strides[3]] ? scores[key] : -FLT_MAX;
  } else if (a.added.data) {
    const float* added = a.added.at(block.batch, block.head(row), block.token(row));
    for (int key = 0; key < count; key++)
      scores[key] += added[(first_key + key) * a.added.strides[3]];
  }
  int visible = std::clamp(block.visible_keys(row) - first_key, 0, count);
  std::fill(scores + visible, scores + (count + LANES - 1) / LANES * LANES, -INFINITY);
}

// Turns scores into weights. Returns the factor for what was added up before.
float weigh(float* scores, int count, float& highest, float& sum) {
  Floats most = all(highest), sums = {};
  for (int key = 0; key < count; key += LANES)
    most = load(scores + key) > most ? load(scores + key) : most;
  float before = highest;
  for (int lane = 0; lane < LANES; lane++) highest = std::max(highest, most[lane]);
  for (int key = 0; key < count; key += LANES) {
    Floats weights = exponential(load(scores + key) - highest, NEGLIGIBLE);
    store(scores + key, weights);
    sums += weights;
  }
  float factor = std::exp(before - highest);
  sum = sum * factor + total(sums);
  return factor;
}

// For a few rows, OpenBLAS would spend more time on repacking the values than on the product.
void add_values(const float* weights, int count, const float* values, size_t stride, int size,
                float* out) {
  constexpr int WIDTH = 8 * LANES;
  for (int start = 0; start < size; start += WIDTH) {
    Floats sums[WIDTH / LANES] = {};
    for (int key = 0; key < count; key++)
      for (int part = 0; part < WIDTH / LANES; part++)
        sums[part] += weights[key] * load(values + key * stride + start + part * LANES);
    for (int part = 0; part < WIDTH / LANES; part++)
      store(out + start + part * LANES, load(out + start + part * LANES) + sums[part]);
  }
}

void attend_block(const Block& block) {
  const Attention& a = block.a;
  const size_t key_size = a.key_size, value_size = a.value_size, rows = block.rows;
  thread_local std::vector<float> buffer;
  buffer.resize(std::max(buffer.size(), rows * (key_size + value_size + BLOCK_KEYS)));
  float *queries = buffer.data(), *out = queries + rows * key_size,
        *scores = out + rows * value_size;
  float highest[BLOCK_ROWS], sums[BLOCK_ROWS];
  std::fill(out, scores, 0);
  for (size_t row = 0; row < rows; row++) {
    std::copy_n(a.q.at(block.batch, block.head(row), block.token(row)), key_size,
                queries + row * key_size);
    highest[row] = a.sinks ? std::max(a.sinks[block.head(row)], -FLT_MAX) : -FLT_MAX;
    sums[row] = a.sinks ? 1 : 0;
  }
  int end = block.visible_keys(rows - 1);
  bool by_row = rows <= FEW_ROWS && value_size % (8 * LANES) == 0;
  for (int first = 0; first < end; first += BLOCK_KEYS) {
    int count = std::min(BLOCK_KEYS, end - first);
    const float* values = a.v.at(block.batch, block.kv_head, first);
    multiply_here({false, true, block.rows, count, a.key_size, a.scale, queries, key_size,
                   a.k.at(block.batch, block.kv_head, first), (size_t)a.k.strides[2], 0, scores,
                   BLOCK_KEYS});
    for (size_t row = 0; row < rows; row++) {
      float *weights = scores + row * BLOCK_KEYS, *result = out + row * value_size;
      mask(block, row, first, count, weights);
      float factor = weigh(weights, count, highest[row], sums[row]);
      for (size_t index = 0; index < value_size; index++) result[index] *= factor;
      if (by_row) add_values(weights, count, values, a.v.strides[2], value_size, result);
    }
    if (!by_row)
      multiply_here({false, false, block.rows, a.value_size, count, 1, scores, BLOCK_KEYS, values,
                     (size_t)a.v.strides[2], 1, out, value_size});
  }
  for (size_t row = 0; row < rows; row++) {
    float* result = a.out.at(block.batch, block.head(row), block.token(row));
    for (size_t index = 0; index < value_size; index++)
      result[index] = out[row * value_size + index] / sums[row];
  }
}

}  // namespace

void attend(const Attention& a) {
  int rows = a.queries * (a.heads / a.kv_heads), matrices = a.batch * a.kv_heads;
  int threads = threads_for((size_t)matrices * rows * a.keys * (a.key_size + a.value_size));
  int least_blocks =
      std::max((rows + BLOCK_ROWS - 1) / BLOCK_ROWS, (threads + matrices - 1) / matrices);
  int block_rows = (rows + least_blocks - 1) / least_blocks,
      blocks = (rows + block_rows - 1) / block_rows;
  auto run = [&](int task) {
    // The last queries see the most keys, and go first.
    int matrix = task % matrices, first_row = (blocks - 1 - task / matrices) * block_rows;
    attend_block({a, matrix / a.kv_heads, matrix % a.kv_heads, first_row,
                  std::min(block_rows, rows - first_row)});
  };
  if (threads > 1) return in_parallel(matrices * blocks, run);
  for (int task = 0; task < matrices * blocks; task++) run(task);
}

}  // namespace kernels
