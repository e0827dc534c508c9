// What masked_softmax and masked_attention share: rows of real tokens, and their softmax.
#pragma once

#include <cmath>

#include "cpu/runtime/offsets.h"
#include "cpu/simd/math.h"

namespace fastrnn {

// Rows of tokens: end to end where `offsets` says, or `width` apart.
struct TokenRows {
  const int64_t* offsets;  // [count + 1], or null.
  const int64_t* lengths;  // [count / rows_per_length], or null.
  int64_t count, width, total, rows_per_length = 1;

  void require_valid() const {
    if (offsets) require_offsets(offsets, count, total);
    if (lengths && count) require_lengths(lengths, count / rows_per_length, width);
  }
  int64_t begin(int64_t row) const { return offsets ? offsets[row] : row * width; }
  int64_t slots(int64_t row) const { return begin(row + 1) - begin(row); }
  int64_t length(int64_t row) const {
    return lengths ? lengths[rows_per_length == 1 ? row : row / rows_per_length] : slots(row);
  }
  int64_t longest() const {
    if (!offsets) return width;
    int64_t most = 0;
    for (int64_t row = 0; row < count; ++row) most = std::max(most, slots(row));
    return most;
  }
};

// The sum of term(i) over the vectors of [0, count). Long rows keep their accuracy.
template <class Term>
FASTRNN_INLINE float sum_of(int64_t count, Term term) {
  constexpr int64_t kRun = 64 * kLanes;
  const auto run = [&](int64_t start) __attribute__((always_inline)) {
    Vec lanes{};
    for (int64_t i = start; i < std::min(count, start + kRun); i += kLanes) lanes += term(i);
    return sum(lanes);
  };
  if (count <= kRun) return run(0);
  double total = 0;
  for (int64_t start = 0; start < count; start += kRun) total += run(start);
  return total;
}

// A short row is one chain of dependent steps, so a tile of rows takes each step together.
constexpr int kSoftmaxRows = 8;

// How many rows of this length a tile should have to stay in L1.
inline int softmax_rows(int64_t length) { return length <= 256 ? kSoftmaxRows : 1; }

// Calls write(r, i, weights) for the vectors of the softmax of read(r, i), where r < rows <=
// kSoftmaxRows and i < length(r). A score of -inf gets zero, even beside NaN. buffer(r) holds whole
// vectors; both callbacks may use it too.
template <class Length, class Buffer, class Read, class Write>
FASTRNN_INLINE void softmax_tile(int rows, Length length, Buffer buffer, Read read, Write write) {
  // Negative zero marks the absent entries among the exponentials, and adds nothing.
  const Vec lowest = splat(-INFINITY), absent = splat(-0.0f);
  float peaks[kSoftmaxRows], inverses[kSoftmaxRows];
  for (int r = 0; r < rows; ++r) {
    const int64_t count = length(r);
    float* row = buffer(r);
    Vec peak = lowest;
    for (int64_t i = 0; i < count; i += kLanes) {
      const IntVec real = lane_numbers() < int(std::min<int64_t>(count - i, kLanes));
      const Vec x = real ? read(r, i) : lowest;
      store(row + i, x);
      peak = max(x, peak);
    }
    peaks[r] = reduce(peak, [](Vec a, Vec b) { return max(a, b); });
  }
  for (int r = 0; r < rows; ++r) {
    float* row = buffer(r);
    inverses[r] = 1 / sum_of(length(r), [&, peak = peaks[r]](int64_t i) {
                    const Vec x = load(row + i), e = x == lowest ? absent : exp(x - peak);
                    store(row + i, e);
                    return e;
                  });
  }
  for (int r = 0; r < rows; ++r) {
    const float* row = buffer(r);
    for (int64_t i = 0, count = length(r); i < count; i += kLanes) {
      const Vec e = load(row + i);
      write(r, i, IntVec(e) == IntVec(absent) ? Vec{} : e * inverses[r]);
    }
  }
}

// Calls write(r, i, gradient of the scores). Where weight(r, i) is zero, as it must be past
// length(r), the gradient is zero and grad(r, i) is ignored. Weights that were `Rounded` to 16 bits
// miss a sum of 1 by enough to spoil the gradient of a dominant one, so that sum is divided out.
template <bool Rounded, class Length, class Weight, class Grad, class Write>
FASTRNN_INLINE void softmax_tile_gradient(int rows, Length length, Weight weight, Grad grad,
                                          Write write) {
  float means[kSoftmaxRows];
  for (int r = 0; r < rows; ++r) {
    means[r] = sum_of(length(r), [&](int64_t i) {
      const Vec y = weight(r, i);
      return y == 0 ? Vec{} : y * grad(r, i);
    });
    if (Rounded) means[r] /= sum_of(length(r), [&](int64_t i) { return weight(r, i); });
  }
  for (int r = 0; r < rows; ++r) {
    for (int64_t i = 0, count = length(r); i < count; i += kLanes) {
      const Vec y = weight(r, i);
      write(r, i, y == 0 ? Vec{} : y * (grad(r, i) - means[r]));
    }
  }
}

template <class T>
FASTRNN_INLINE void fill_zeros(T* to, int64_t count) {
  if (count > 0) memset(to, 0, count * sizeof(T));
}

}  // namespace fastrnn
