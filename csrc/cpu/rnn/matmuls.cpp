#include "cpu/rnn/matmuls.h"

#include "cpu/gemm/packed_matrix.h"
#include "cpu/gemm/thin_matmuls.h"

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

// Calls body(format), with the format that the matmuls by this operand use.
template <class B, class Body>
void with_format(bool bfloat16_dot, Body body) {
  if constexpr (kMayPair<B>) {
    if (bfloat16_dot) return body(BFloat16DotFormat{});
  }
  body(Float32Format{});
}

template <class T, class B>
void pack_and_multiply(const WeightSlice& slice, const B& b, bool bfloat16_dot, int64_t rows,
                       Matrix<const T> a, Matrix<float> out, AddendRows addend) {
  with_format<B>(bfloat16_dot, [&](auto format) {
    multiply_by_panels(rows, slice.columns, format.lanes(slice.k_size),
                       format.a_operand(ByRows{a}, slice.k_size), format.b_operand(b, slice.k_size),
                       out, addend);
  });
}

// For a transposed slice of a weight of Ts.
template <class T, class A>
void multiply_transposed(const WeightSlice& b, bool bfloat16_dot, int64_t rows, Matrix<const A> a,
                         Matrix<float> out, AddendRows addend) {
  if (rows > kFewRows && (bfloat16_dot || !prefers_dots(rows, b.k_size))) {
    return pack_and_multiply(b, transposed<T>(b), bfloat16_dot, rows, a, out, addend);
  }
  const int64_t run = b.gap ? b.run : b.columns;
  const T* weight = b.data.as<T>();
  for (int64_t j = 0; j < b.columns; j += run, weight += (run + b.gap) * b.stride) {
    multiply_by_dots(rows, run, b.k_size, ByRows{a}, ByColumns{rows_of(weight, b.stride)},
                     out.from(0, j), addend.data ? addend.from(0, j) : addend);
  }
}

}  // namespace

void multiply_by(const WeightSlice& b, bool bfloat16_dot, int64_t rows, Matrix<const float> a,
                 Matrix<float> out, AddendRows addend) {
  if (rows == 0) return;
  b.data.visit([&]<class T>(const T* weight) {
    if (b.transposed) return multiply_transposed<T>(b, bfloat16_dot, rows, a, out, addend);
    bfloat16_dot &= rows > kFewRows;
    if constexpr (std::is_same_v<T, float>) {
      if (rows <= kInPlaceRows && !bfloat16_dot) {
        return multiply_in_place(rows, b.columns, b.k_size, a, {weight, b.stride}, out, addend);
      }
    }
    pack_and_multiply(b, ByRows{rows_of(weight, b.stride)}, bfloat16_dot, rows, a, out, addend);
  });
}

void multiply_by(const WeightSlice& b, bool bfloat16_dot, int64_t rows, Elements a,
                 const int64_t* picks, Matrix<float> out, AddendRows addend) {
  a.visit([&]<class T>(const T* data) {
    multiply_transposed<T>(b, bfloat16_dot, rows, Matrix<const T>{data, b.k_size, picks}, out,
                           addend);
  });
}

void StepWeight::pack(int part, int parts) const {
  const auto pack_from = [&]<class B>(const B& b) {
    with_format<B>(bfloat16_dot_, [&]<class Format>(Format) {
      PackedMatrix<Format>::pack(b, slice_.k_size, slice_.columns, panels_, part, parts);
    });
  };
  slice_.data.visit([&]<class T>(const T* data) {
    slice_.transposed ? pack_from(transposed<T>(slice_))
                      : pack_from(ByRows{rows_of(data, slice_.stride)});
  });
}

void StepWeight::multiply(int64_t rows, Matrix<const float> a, Matrix<float> out,
                          AddendRows addend) {
  if (!panels_) return multiply_by(slice_, bfloat16_dot_, rows, a, out, addend);
  // Each pass starts with the panels that the last one ended with, which are still in cache.
  descending_ = !descending_;
  with_format<decltype(ByRows{a})>(bfloat16_dot_, [&]<class Format>(Format) {
    const PackedMatrix<Format> b(panels_, slice_.k_size, slice_.columns);
    b.multiply(rows, ByRows{a}, out, addend, descending_);
  });
}

}  // namespace fastrnn
