// Matmuls by a weight that `fastrnn.freeze` packed once: out = addend + rows W^T.
// fastrnn/reference/formats.py defines the formats, and how a row is rounded to each.
//
// W is cut into strips of 16 output columns, whatever the instruction set. A strip is a run of
// cache lines, each with one 32-bit word for each column. A word holds neighbours along K: one
// float32, two bfloat16 or four int8. An int8 strip opens with two more lines: each column's sum,
// and its scale.
//
// Each result is summed along K in order, so it depends on neither the other rows nor the threads.
#pragma once

#include "common/weight_format.h"
#include "cpu/runtime/memory.h"
#include "cpu/simd/elements.h"

namespace fastrnn {

struct FrozenMatrix {
  const float* data = nullptr;  // Words, of whatever format.
  WeightFormat format = WeightFormat::kFloat32;
  int64_t depth = 0;  // K.
  bool raw = false;   // Whether it meets a module's own input.
};

// A row, rounded to a format. In int8 one of wide range has a second term, for what the first lost.
struct Term {
  const float* words;
  float scale;
  int32_t negatives;  // The total size of its negative entries, if the dot needs that.
  float* out;
  const float* addend;  // May be `out`, or null.
};

// One thread's room for the rows of a matmul.
class FrozenMatmul {
 public:
  FrozenMatmul(Arena& arena, int64_t most_rows, int64_t most_depth)
      : terms_(arena.take<Term>(2 * most_rows)),
        words_(arena.take<float>(2 * most_rows * (round_up(most_depth, 16) + 16))) {}

  // out(i) = addend(i) + row(i) W^T, for i < rows and some `columns` of W^T, which start on a
  // strip. If `descending`, the last strips come first: a caller that alternates finds them in
  // cache.
  template <class Row, class Out, class Addend>
  void operator()(const FrozenMatrix& matrix, Range columns, int64_t rows, Row row, Out out,
                  Addend addend, bool descending = false) {
    count_ = used_ = 0;
    for (int64_t i = 0; i < rows; ++i) add_row(matrix, as_elements(row(i)), out(i), addend(i));
    multiply(matrix, columns, descending);
  }

 private:
  static Elements as_elements(Elements row) { return row; }
  static Elements as_elements(const float* row) {
    return {const_cast<float*>(row), DType::kFloat32};
  }

  void add_row(const FrozenMatrix& matrix, Elements row, float* out, const float* addend);
  void multiply(const FrozenMatrix& matrix, Range columns, bool descending) const;

  Term* terms_;
  float* words_;
  int64_t count_ = 0, used_ = 0;
};

}  // namespace fastrnn
