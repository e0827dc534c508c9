// The operands of a matmul: functions from a row or column number to its address, so that
// gathered and scattered rows cost nothing.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "common/portable.h"

namespace fastrnn {

// A matrix whose entry (i, j) is row(i)[j]. A row may be anything that `load` reads.
template <class Row>
struct ByRows {
  Row row;
};

// A matrix whose entry (i, j) is column(j)[i]. When it is packed, a null column counts as zeros.
template <class Column>
struct ByColumns {
  Column column;
};

// An operand A whose entry (i, j) is first(i)[j * step].
template <class First>
struct Strided {
  First first;
  int64_t step;
};

template <class Row>
ByRows(Row) -> ByRows<Row>;
template <class Column>
ByColumns(Column) -> ByColumns<Column>;
template <class First>
Strided(First, int64_t) -> Strided<First>;

// What a function from a number to an address points at.
template <class Line>
using EntryOf = std::remove_cvref_t<decltype(*std::declval<Line>()(0))>;

// The rows of an array, `stride` elements apart.
template <class T>
struct RowsOf {
  T* data;
  int64_t stride;
  T* operator()(int64_t i) const { return data + i * stride; }
};

template <class T>
RowsOf<T> rows_of(T* data, int64_t stride) {
  return {data, stride};
}

// Row i starts at data + picks[i] * stride, or at data + i * stride without `picks`.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t stride = 0;
  const int64_t* picks = nullptr;

  FASTRNN_INLINE T* operator()(int64_t i) const { return data + (picks ? picks[i] : i) * stride; }

  // The part from this row and column on.
  FASTRNN_INLINE Matrix from(int64_t row, int64_t column = 0) const {
    if (picks) return {data + column, stride, picks + row};
    return {data + row * stride + column, stride};
  }

  operator Matrix<const T>() const { return {data, stride, picks}; }
};

}  // namespace fastrnn
