// Float32 matmuls that are too thin for packing to pay, as a single step of a small batch gives.
// Their time goes to streaming one large matrix, which they do once and in order.
#pragma once

#include "cpu/gemm/matmul.h"

namespace fastrnn {

// Up to this many rows of A, a row-major B is best read in place.
constexpr int64_t kInPlaceRows = 8 * kTileRows;

// out = a b + addend, for a b of [k_size, columns] that is read in place. k_size > 0.
void multiply_in_place(int64_t rows, int64_t columns, int64_t k_size, Matrix<const float> a,
                       RowsOf<const float> b, Matrix<float> out, Matrix<const float> addend);

constexpr int kMostOuterProducts = 4;

// out = a^T b, added to out if `add`, where a and b have k_size <= kMostOuterProducts rows.
void sum_few_outer_products(int64_t rows, int64_t columns, int k_size, RowsOf<const float> a,
                            Matrix<const float> b, RowsOf<float> out, bool add);

}  // namespace fastrnn
