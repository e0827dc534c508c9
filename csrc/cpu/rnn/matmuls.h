// The matmuls by a layer's weights. They know nothing of the cell, and are compiled once.
#pragma once

#include "cpu/gemm/matmul.h"
#include "cpu/runtime/memory.h"

namespace fastrnn {

// Part of a weight W, in place, as a matmul's B.
struct WeightSlice {
  Elements data;
  int64_t stride = 0, k_size = 0, columns = 0;
  bool transposed = false;
  int64_t run = 0, gap = 0;  // If transposed: `gap` rows of W are skipped after every `run`.

  // For a W^T: the rows of `units` in each of the gates of a [gates * hidden, stride] weight. The
  // result has one gate's units after another's.
  static WeightSlice rows(Elements weight, int64_t stride, int64_t k_size, int gates,
                          int64_t hidden, Range units) {
    const int64_t run = units.size();
    return {weight + units.begin * stride, stride, k_size, gates * run, true, run,
            gates > 1 ? hidden - run : 0};
  }

  // For a W: some columns of a [k_size, stride] weight.
  static WeightSlice columns_of(Elements weight, int64_t stride, int64_t k_size, Range columns) {
    return {weight + columns.begin, stride, k_size, columns.size()};
  }
};

// What is added to a matmul's result: `out` itself, other rows, one row for all, or nothing.
using AddendRows = Matrix<const float>;

// out = a B + addend.
void multiply_by(const WeightSlice& b, bool bfloat16_dot, int64_t rows, Matrix<const float> a,
                 Matrix<float> out, AddendRows addend = {});

// The same for a transposed slice and the rows `picks` of an `a` that has the weight's dtype.
void multiply_by(const WeightSlice& b, bool bfloat16_dot, int64_t rows, Elements a,
                 const int64_t* picks, Matrix<float> out, AddendRows addend);

// A slice that every step multiplies by: packed into the call's workspace, or else read in place.
class StepWeight {
 public:
  // With room to pack a slice of this shape, if `packed`.
  StepWeight(bool bfloat16_dot, bool packed, int64_t k_size, int64_t columns, Arena& arena)
      : bfloat16_dot_(bfloat16_dot),
        panels_(packed ? arena.take<float>(packed_floats(k_size, columns)) : nullptr) {}

  // Threads that hold copies may each pack one of `parts`, and must then synchronise.
  void load(const WeightSlice& slice, int part = 0, int parts = 1) {
    slice_ = slice;
    if (panels_) pack(part, parts);
  }

  bool is_packed() const { return panels_; }

  void multiply(int64_t rows, Matrix<const float> a, Matrix<float> out, AddendRows addend = {});

 private:
  void pack(int part, int parts) const;

  bool bfloat16_dot_, descending_ = false;
  float* panels_;
  WeightSlice slice_;
};

}  // namespace fastrnn
