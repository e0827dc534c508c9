#include "cpu/rnn/matmuls.h"

#include "cpu/gemm/packed_matrix.h"

namespace fastrnn {
namespace {

// The row of the weight for each column of a transposed slice.
template <class T>
struct SliceRows {
  const T* data;
  int64_t stride;
  uint32_t run, gap;

  const T* operator()(int64_t j) const {
    return data + (gap ? j + uint32_t(j) / run * gap : j) * stride;
  }
};

template <class T>
ByColumns<SliceRows<T>> transposed(const WeightSlice& slice) {
  return {{slice.data.as<T>(), slice.stride, uint32_t(slice.run), uint32_t(slice.gap)}};
}

// Calls body(the slice as an operand).
template <class Body>
void with_operand(const WeightSlice& slice, Body body) {
  slice.data.visit([&]<class T>(const T* data) {
    slice.transposed ? body(transposed<T>(slice)) : body(ByRows{rows_of(data, slice.stride)});
  });
}

}  // namespace

void multiply_by(const WeightSlice& b, bool bfloat16_dot, int64_t rows, Matrix<const float> a,
                 Matrix<float> out, AddendRows addend) {
  with_operand(b, [&](const auto& operand) {
    multiply(bfloat16_dot, rows, b.columns, b.k_size, ByRows{a}, operand, out, addend);
  });
}

void multiply_by(const WeightSlice& b, bool bfloat16_dot, int64_t rows, Elements a,
                 const int64_t* picks, Matrix<float> out, AddendRows addend) {
  a.visit([&]<class T>(const T* data) {
    multiply(bfloat16_dot, rows, b.columns, b.k_size,
             ByRows{Matrix<const T>{data, b.k_size, picks}}, transposed<T>(b), out, addend);
  });
}

void StepWeight::pack(int part, int parts) const {
  with_operand(slice_, [&]<class B>(const B& b) {
    const auto pack_as = [&]<class Format>(Format) {
      PackedMatrix<Format>::pack(b, slice_.k_size, slice_.columns, panels_, part, parts);
    };
    if constexpr (kMayPair<B>) {
      if (bfloat16_dot_) return pack_as(BFloat16DotFormat{});
    }
    pack_as(Float32Format{});
  });
}

void StepWeight::multiply(int64_t rows, Matrix<const float> a, Matrix<float> out,
                          AddendRows addend) {
  if (!panels_) return multiply_by(slice_, bfloat16_dot_, rows, a, out, addend);
  // Each pass starts with the panels that the last one ended with, which are still in cache.
  descending_ = !descending_;
  const auto multiply_as = [&]<class Format>(Format) {
    const PackedMatrix<Format> b(panels_, slice_.k_size, slice_.columns);
    b.multiply(rows, ByRows{a}, out, addend, descending_);
  };
  if constexpr (kHasBFloat16Dot) {
    if (bfloat16_dot_) return multiply_as(BFloat16DotFormat{});
  }
  multiply_as(Float32Format{});
}

}  // namespace fastrnn
