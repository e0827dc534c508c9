// The two matmuls that attention is made of. Many queries go through the packed matmul;
// for a few, packing would cost more than it saves, so keys and values are read in place.
#pragma once

#include "cpu/gemm/matmul.h"

namespace fastrnn {

// Entry (i, k) is data[i * stride + k * step].
struct Factors {
  const float* data;
  int64_t stride, step;
};

// Whether many queries meet keys and values of this type in bfloat16.
template <class T>
bool uses_bfloat16_dot() {
  return std::is_same_v<T, BFloat16> && uses_bfloat16_dot(DType::kBFloat16);
}

// out(i)[j] = dot(a(i), b(j)), for i < rows and j < columns.
template <class T>
void inner(int64_t rows, int64_t columns, int64_t width, Matrix<const float> a, Matrix<const T> b,
           Matrix<float> out) {
  multiply(uses_bfloat16_dot<T>(), rows, columns, width, ByRows{a}, ByColumns{b}, out, no_addend);
}

// `mix` where K is one.
template <class T>
void outer(int64_t rows, int64_t width, Factors factors, const T* vector, Matrix<float> out,
           bool add) {
  for (int64_t i = 0; i < rows; ++i) {
    const float factor = factors.data[i * factors.stride];
    float* to = out(i);
    const auto step = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
      const Vec term = factor * load(vector + at, count);
      store(to + at, add ? term + load(to + at, count) : term, count);
    };
    int64_t at = 0;
    for (; at + kLanes <= width; at += kLanes) step(at, kLanes);
    if (at < width) step(at, width - at);
  }
}

// Up to `Vectors` vectors of one row of `mix`, held in registers.
template <int Vectors, class T>
void weighted_sum(const float* factors, int64_t step, Matrix<const T> b, Range terms,
                  int64_t column, int64_t width, float* out, bool add) {
  constexpr int kLast = (Vectors - 1) * kLanes;
  if constexpr (Vectors > 1) {
    if (width <= kLast) {
      return weighted_sum<Vectors - 1>(factors, step, b, terms, column, width, out, add);
    }
  }
  const auto lanes = [&](int j) { return j < Vectors - 1 ? kLanes : width - kLast; };
  Vec sums[Vectors] = {};
  for (int64_t k = terms.begin; k < terms.end; ++k) {
    const Vec factor = splat(factors[k * step]);
    const T* from = b(k) + column;
#pragma GCC unroll 16
    for (int j = 0; j < Vectors; ++j) sums[j] += factor * load(from + j * kLanes, lanes(j));
  }
#pragma GCC unroll 16
  for (int j = 0; j < Vectors; ++j) {
    if (add) sums[j] += load(out + j * kLanes, lanes(j));
    store(out + j * kLanes, sums[j], lanes(j));
  }
}

// out(i) = the sum over k < k_size of factors(i, k) * b(k), added to out(i) if `add`.
template <class T>
void mix(int64_t rows, int64_t k_size, int64_t width, Factors factors, Matrix<const T> b,
         Matrix<float> out, bool add) {
  if (rows > kFewRows && k_size > 1) {
    const Strided a{rows_of(factors.data, factors.stride), factors.step};
    const auto addend = [&](int64_t i) -> const float* { return add ? out(i) : nullptr; };
    if (uses_bfloat16_dot<T>() && factors.step == 1) {
      return multiply(true, rows, width, k_size, ByRows{a.first}, ByRows{b}, out, addend);
    }
    return multiply(rows, width, k_size, a, ByRows{b}, out, addend);
  }
  if (k_size == 1) return outer(rows, width, factors, b(0), out, add);
  constexpr int kSums = kRegisters / 2;
  // A run of rows stays in cache for all of its columns, and long sums keep their accuracy.
  const int64_t run = k_size <= 1024 ? 32 : 256;
  for (int64_t k = 0; k < std::max<int64_t>(k_size, 1); k += run) {
    const Range terms{k, std::min(k_size, k + run)};
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t column = 0; column < width; column += kSums * kLanes) {
        weighted_sum<kSums>(factors.data + i * factors.stride, factors.step, b, terms, column,
                            width - column, out(i) + column, add || k > 0);
      }
    }
  }
}

}  // namespace fastrnn
