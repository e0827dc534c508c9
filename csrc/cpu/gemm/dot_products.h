// A product of a few rows with a ByColumns operand that is read where it lies, as dot products.
// Columns are read a few at a time, from end to end, which the processor's prefetchers follow. The
// sums of kLanes of them are then reduced together.
#pragma once

#include "cpu/gemm/operands.h"
#include "cpu/simd/vector.h"

namespace fastrnn {

// Rows whose sums fit in the registers. Without FMA a product needs a register too.
constexpr int kTileRows = kLanes > 4 ? 6 : kRegisters == 32 ? 5 : 4;

// Up to kFewRows, no product gains by packing its right operand. From kManyRows on, all do.
constexpr int64_t kFewRows = 4, kManyRows = 6 * kTileRows;

// Whether packing costs less than reducing this many rows' sums, which is the same at any depth.
inline bool packing_pays(int64_t rows, int64_t depth) {
  return rows > kFewRows && 7 * rows > depth;
}

// Otherwise the compiler loads a vector again for each use, and loads bound the loop.
FASTRNN_INLINE Vec in_register(Vec v) {
#ifdef __x86_64__
  asm("" : "+v"(v));
#endif
  return v;
}

// totals[i][j] = dot(left[i], right(j)), for i < Rows and j < columns <= kLanes.
template <int Rows, class Left, class Column>
FASTRNN_INLINE void dot_tile(int columns, const Left* const* left, Column right, int64_t depth,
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
        const Vec factor = in_register(load(left[i] + k, count));
#pragma GCC unroll 4
        for (int j = 0; j < kTogether; ++j) dots[i][j] += factor * entries[j];
      }
    };
    if (first < columns) {
      for (int j = 0; j < kTogether; ++j) from[j] = right(first + j);
      int64_t k = 0;
      for (; k + kLanes <= depth; k += kLanes) add_terms(k, kLanes);
      if (k < depth) add_terms(k, depth - k);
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
template <int Rows = kTileRows, class Left, class Right>
[[gnu::noinline]] void any_dot_tile(int rows, int columns, const Left* const* left,
                                    const Right* const* right, int64_t depth, Vec* totals) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return any_dot_tile<Rows - 1>(rows, columns, left, right, depth, totals);
  }
  dot_tile<Rows>(columns, left, [=](int j) { return right[j]; }, depth, totals);
}

// As `multiply`, for rows < kManyRows.
template <class Row, class Column, class Out, class Addend>
void multiply_by_dots(int64_t rows, int64_t columns, int64_t depth, const ByRows<Row>& left,
                      const ByColumns<Column>& right, Out out, Addend addend) {
  const EntryOf<Row>* factors[kManyRows];
  const EntryOf<Column>* entries[kLanes];
  for (int i = 0; i < rows; ++i) factors[i] = left.row(i);
  const int height = rows <= kTileRows ? rows : ceil_div(rows, ceil_div(rows, kTileRows));
  for (int64_t j = 0; j < columns; j += kLanes) {
    const int width = std::min<int64_t>(columns - j, kLanes);
    const auto* spare = right.column(j);
    const auto column = [&](int lane) {
      const auto* found = lane < width ? right.column(j + lane) : nullptr;
      return found ? found : spare;
    };
    Vec totals[kManyRows];
    if (rows == 1) {
      dot_tile<1>(width, factors, column, depth, totals);
    } else {
      for (int lane = 0; lane < kLanes; ++lane) entries[lane] = column(lane);
      for (int i = 0; i < rows; i += height) {
        any_dot_tile(std::min<int>(height, rows - i), width, factors + i, entries, depth,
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
