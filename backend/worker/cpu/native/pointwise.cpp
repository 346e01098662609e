// What MLX puts together from many small operations on a CPU, each in one pass.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels.h"
#include "lanes.h"

namespace kernels {
namespace {

// Calls `work` with the start and the end of each thread's share of `count` items.
template <typename Work>
void in_shares(size_t count, size_t cost_of_each, const Work& work) {
  int shares = threads_for(count * cost_of_each);
  in_parallel(shares,
              [&](int share) { work(count * share / shares, count * (share + 1) / shares); });
}

INLINE Floats sigmoid_of(Floats x) {
  Floats small = exponential(x < 0 ? x : -x);
  return (x < 0 ? small : all(1)) / (1 + small);
}

}  // namespace

void normalize(const float* x, size_t rows, int size, const float* weight, float eps, float* out) {
  in_shares(rows, size, [=](size_t start, size_t end) {
    for (size_t row = start; row < end; row++) {
      const float* values = x + row * size;
      Floats squares = {};
      int done = 0;
      for (; done + LANES <= size; done += LANES)
        squares += load(values + done) * load(values + done);
      float sum = total(squares);
      for (; done < size; done++) sum += values[done] * values[done];
      float factor = 1 / std::sqrt(sum / size + eps);
      for (int index = 0; index < size; index++)
        out[row * size + index] = values[index] * factor * (weight ? weight[index] : 1);
    }
  });
}

void sigmoid(const float* x, size_t count, float* out) {
  size_t whole = count / LANES;
  in_shares(whole, 4 * LANES, [=](size_t start, size_t end) {
    for (size_t at = start * LANES; at < end * LANES; at += LANES)
      store(out + at, sigmoid_of(load(x + at)));
  });
  for (size_t at = whole * LANES; at < count; at++) out[at] = sigmoid_of(all(x[at]))[0];
}

float log_sum_exp(const float* x, int count) {
  int whole = count / LANES * LANES;
  Floats rest = all(-INFINITY), sums = {};
  for (int at = whole; at < count; at++) rest[at - whole] = x[at];
  Floats most = rest;
  for (int at = 0; at < whole; at += LANES) most = load(x + at) > most ? load(x + at) : most;
  float highest = -INFINITY;
  for (int lane = 0; lane < LANES; lane++) highest = std::max(highest, most[lane]);
  if (std::isinf(highest))
    return std::any_of(x, x + count, [](float value) { return std::isnan(value); }) ? NAN : highest;
  for (int at = 0; at < whole; at += LANES) sums += exponential(load(x + at) - highest);
  return highest + std::log(total(sums + exponential(rest - highest)));
}

void rotate(const Rotation& r) {
  int pairs = r.rotated / 2;
  // A pair is two neighbours, or one value from each half.
  int step = r.neighbours ? 2 : 1, apart = r.neighbours ? 1 : pairs;
  in_shares((size_t)r.batch * r.tokens, r.heads * r.size + 32 * pairs,
            [&](size_t start, size_t end) {
              std::vector<float> cosines(pairs), sines(pairs);
              for (size_t index = start; index < end; index++) {
                int batch = index / r.tokens, token = index % r.tokens;
                float position = (r.offsets[batch] + token) * r.scale;
                for (int pair = 0; pair < pairs; pair++) {
                  cosines[pair] = std::cos(position * r.inverse_frequencies[pair]);
                  sines[pair] = std::sin(position * r.inverse_frequencies[pair]);
                }
                for (int head = 0; head < r.heads; head++) {
                  const float* in = r.in.at(batch, head, token);
                  float* out = r.out.at(batch, head, token);
                  for (int pair = 0; pair < pairs; pair++) {
                    float first = in[pair * step], second = in[pair * step + apart];
                    out[pair * step] = first * cosines[pair] - second * sines[pair];
                    out[pair * step + apart] = first * sines[pair] + second * cosines[pair];
                  }
                  std::copy(in + r.rotated, in + r.size, out + r.rotated);
                }
              }
            });
}

}  // namespace kernels
