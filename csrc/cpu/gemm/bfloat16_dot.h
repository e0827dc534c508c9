// Matmuls by the bfloat16 dot instruction. A 32-bit lane holds a *pair* of entries that are
// neighbours along K, and the instruction multiplies two pairs and adds both results in float32. So
// such a matmul is an ordinary one of half the K, with another innermost instruction.
#pragma once

#include <type_traits>

#include "cpu/gemm/operands.h"
#include "cpu/simd/vector.h"

namespace fastrnn {

#ifdef __AVX512F__
constexpr bool kHasBFloat16Dot = true;

// Intel's instruction is no faster than two FMAs.
inline bool uses_bfloat16_dot(DType dtype) {
  return dtype == DType::kBFloat16 && __builtin_cpu_is("amd") &&
         __builtin_cpu_supports("avx512bf16");
}

// In assembly, so that the compiler cannot use these extensions anywhere else.
FASTRNN_INLINE Vec add_pair_products(Vec sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// The lanes of `low` and then of `high`, as bfloat16.
FASTRNN_INLINE Vec round_both(Vec low, Vec high) {
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(low) : "v"(high));
  return low;
}

// Lane i pairs lane i of `even` with that of `odd`.
FASTRNN_INLINE Vec pair_lanes(Vec even, Vec odd) {
  const IntVec halves = lane_numbers() * 0x10001 + (kLanes << 16);
  return Vec(_mm512_permutexvar_epi16(__m512i(halves), __m512i(round_both(even, odd))));
}

// The first `count` entries, then zeros.
FASTRNN_INLINE Vec load_pairs(const BFloat16* from, int64_t count) {
  return Vec(_mm512_maskz_loadu_epi16(count >= 2 * kLanes ? ~0u : (1u << count) - 1, from));
}

FASTRNN_INLINE Vec load_pairs(const float* from, int64_t count) {
  const Vec high = count > kLanes ? load(from + kLanes, count - kLanes) : Vec{};
  return round_both(load(from, count), high);
}
#else
constexpr bool kHasBFloat16Dot = false;
inline bool uses_bfloat16_dot(DType) { return false; }
Vec add_pair_products(Vec sum, Vec a, Vec b);
Vec pair_lanes(Vec even, Vec odd);
#endif

// The pairs within a run of `size` entries.
template <class T>
struct PairsAlong {
  const T* data = nullptr;
  int64_t size = 0;

  explicit operator bool() const { return data; }
  PairsAlong operator+(int64_t pairs) const { return {data + 2 * pairs, size - 2 * pairs}; }
};

template <class T>
FASTRNN_INLINE Vec load(PairsAlong<T> from, int64_t count) {
  return load_pairs(from.data, std::min(from.size, 2 * count));
}

// The pairs between two rows. A null `odd` row is zero.
template <class T>
struct PairsAcross {
  const T *even, *odd;

  PairsAcross operator+(int64_t i) const { return {even + i, odd ? odd + i : nullptr}; }
};

template <class T>
FASTRNN_INLINE Vec load(PairsAcross<T> from, int64_t count) {
  return pair_lanes(load(from.even, count), from.odd ? load(from.odd, count) : Vec{});
}

template <class Line>
struct Along {
  Line line;
  int64_t k_size;
  PairsAlong<EntryOf<Line>> operator()(int64_t i) const { return {line(i), k_size}; }
};

template <class Row>
struct Across {
  Row row;
  int64_t k_size;
  PairsAcross<EntryOf<Row>> operator()(int64_t k) const {
    return {row(2 * k), 2 * k + 1 < k_size ? row(2 * k + 1) : nullptr};
  }
};

inline int64_t pair_count(int64_t k_size) { return ceil_div(k_size, 2); }

template <class Row>
ByRows<Along<Row>> a_pairs(const ByRows<Row>& a, int64_t k_size) {
  return {{a.row, k_size}};
}

template <class Row>
ByRows<Across<Row>> b_pairs(const ByRows<Row>& b, int64_t k_size) {
  return {{b.row, k_size}};
}

template <class Column>
ByColumns<Along<Column>> b_pairs(const ByColumns<Column>& b, int64_t k_size) {
  return {{b.column, k_size}};
}

template <class B>
constexpr bool kHoldsPairs = false;
template <class Row>
constexpr bool kHoldsPairs<ByRows<Across<Row>>> = true;
template <class Column>
constexpr bool kHoldsPairs<ByColumns<Along<Column>>> = true;

// Whether to compile a bfloat16 dot matmul for this operand.
template <class Operand>
constexpr bool kMayPair = false;
template <template <class> class Form, class Line>
constexpr bool kMayPair<Form<Line>> = kHasBFloat16Dot && !std::is_same_v<EntryOf<Line>, Float16>;

// Writes the pairs between `k_size` rows, which a Strided A needs. `to` may be `from`.
template <class Row>
void pair_rows(Row from, int64_t k_size, int64_t width, RowsOf<float> to) {
  for (int64_t k = 0; k < pair_count(k_size); ++k) {
    const auto pairs = Across<Row>{from, k_size}(k);
    for (int64_t j = 0; j < width; j += kLanes) {
      store(to(k) + j, load(pairs + j, width - j), width - j);
    }
  }
}

}  // namespace fastrnn
