// A matmul of a few rows with a ByColumns operand that is read in place, as dot products.
// Columns are read a few at a time, from end to end, which the processor's prefetchers follow. The
// sums of kLanes of them are then reduced together.
#pragma once

#include "cpu/gemm/operands.h"
#include "cpu/simd/vector.h"

namespace fastrnn {

// Rows whose sums fit in the registers. Without FMA a product needs a register too.
constexpr int kTileRows = kLanes > 4 ? 6 : kRegisters == 32 ? 5 : 4;

// Up to kFewRows, no matmul gains by packing B. From kManyRows on, all do.
constexpr int64_t kFewRows = 4, kManyRows = 6 * kTileRows;

// Whether packing costs less than reducing this many rows' sums, which is the same at any K.
inline bool packing_pays(int64_t rows, int64_t k_size) {
  return rows > kFewRows && 7 * rows > k_size;
}

inline bool prefers_dots(int64_t rows, int64_t k_size) {
  return rows < kManyRows && !packing_pays(rows, k_size);
}

// Otherwise the compiler loads a vector again for each use, and loads bound the loop.
FASTRNN_INLINE Vec in_register(Vec v) {
#ifdef __x86_64__
  asm("" : "+v"(v));
#endif
  return v;
}

// totals[i][j] = dot(a[i], b(j)), for i < Rows and j < columns <= kLanes.
template <int Rows, class A, class Column>
FASTRNN_INLINE void dot_tile(int columns, const A* const* a, Column b, int64_t k_size,
                             Vec* totals) {
  constexpr int kTogether = 4 * Rows + 5 <= kRegisters ? 4 : 2;
  constexpr int kLine = 64 / sizeof(EntryOf<Column>);
  Vec sums[Rows][kLanes];
#pragma GCC unroll 4
  for (int first = 0; first < kLanes; first += kTogether) {
    Vec dots[Rows][kTogether] = {};
    const EntryOf<Column>* from[kTogether];
    const auto add_terms = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
      Vec entries[kTogether];
#pragma GCC unroll 4
      for (int j = 0; j < kTogether; ++j) {
        entries[j] = in_register(load(from[j] + k, count));
        // Columns mostly lie end to end, so these are the lines that come next.
        if (j * kLanes % kLine == 0) {
          __builtin_prefetch(from[0] + kTogether * k + j * kLanes + 64 * kLine);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const Vec factor = in_register(load(a[i] + k, count));
#pragma GCC unroll 4
        for (int j = 0; j < kTogether; ++j) dots[i][j] += factor * entries[j];
      }
    };
    if (first < columns) {
      for (int j = 0; j < kTogether; ++j) from[j] = b(first + j);
      int64_t k = 0;
      for (; k + kLanes <= k_size; k += kLanes) add_terms(k, kLanes);
      if (k < k_size) add_terms(k, k_size - k);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kTogether; ++j) sums[i][first + j] = dots[i][j];
    }
  }
  for (int i = 0; i < Rows; ++i) totals[i] = sum_each(sums[i]);
}

// The same for `rows` <= Rows. One copy serves every kind of operand.
template <int Rows = kTileRows, class A, class B>
[[gnu::noinline]] void any_dot_tile(int rows, int columns, const A* const* a, const B* const* b,
                                    int64_t k_size, Vec* totals) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return any_dot_tile<Rows - 1>(rows, columns, a, b, k_size, totals);
  }
  dot_tile<Rows>(columns, a, [=](int j) { return b[j]; }, k_size, totals);
}

// As `multiply`, for rows < kManyRows.
template <class Row, class Column, class Out, class Addend>
void multiply_by_dots(int64_t rows, int64_t columns, int64_t k_size, const ByRows<Row>& a,
                      const ByColumns<Column>& b, Out out, Addend addend) {
  const EntryOf<Row>* factors[kManyRows];
  const EntryOf<Column>* entries[kLanes];
  for (int i = 0; i < rows; ++i) factors[i] = a.row(i);
  const int height = rows <= kTileRows ? rows : ceil_div(rows, ceil_div(rows, kTileRows));
  for (int64_t j = 0; j < columns; j += kLanes) {
    const int width = std::min<int64_t>(columns - j, kLanes);
    const auto column = [&](int lane) { return b.column(j + std::min(lane, width - 1)); };
    Vec totals[kManyRows];
    if (rows == 1 && width == kLanes) {
      dot_tile<1>(kLanes, factors, [&](int lane) { return b.column(j + lane); }, k_size, totals);
    } else {
      for (int lane = 0; lane < kLanes; ++lane) entries[lane] = column(lane);
      for (int i = 0; i < rows; i += height) {
        any_dot_tile(std::min<int>(height, rows - i), width, factors + i, entries, k_size,
                     totals + i);
      }
    }
    for (int i = 0; i < rows; ++i) {
      const float* earlier = addend(i);
      store(out(i) + j, earlier ? totals[i] + load(earlier + j, width) : totals[i], width);
    }
  }
}

}  // namespace fastrnn
