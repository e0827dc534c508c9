// The vector type that all CPU kernels are written over, at the width of this build's instruction
// set, with loads and stores for every element type.
#pragma once

#include <algorithm>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/dtype.h"

namespace fastrnn {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));  // Also a comparison's result.
using BitsVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfVec = uint16_t __attribute__((vector_size(2 * kLanes)));

// It keeps every bit, which pairs of bfloat16 need.
FASTRNN_INLINE Vec splat(float x) { return Vec(bit_cast<uint32_t>(x) + BitsVec{}); }

// The vector whose lane i is lane Pick(i) of `a` followed by `b`.
template <auto Pick>
FASTRNN_INLINE Vec shuffle(Vec a, Vec b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick(I)...);
#else
    return __builtin_shuffle(a, b, IntVec{Pick(I)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

FASTRNN_INLINE IntVec lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return IntVec{I...};
  }(std::make_integer_sequence<int, kLanes>{});
}

FASTRNN_INLINE Vec load(const float* from) {
  Vec v;
  memcpy(&v, from, sizeof v);
  return v;
}

FASTRNN_INLINE Vec load(const BFloat16* from) {
#if defined(__AVX512F__)
  return Vec(BitsVec(_mm512_maskz_cvtepu16_epi32(-1, _mm256_loadu_epi16(from))) << 16);
#elif defined(__AVX2__)
  return Vec(BitsVec(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from))) << 16);
#else
  HalfVec bits;
  memcpy(&bits, from, sizeof bits);
  return Vec(__builtin_convertvector(bits, BitsVec) << 16);
#endif
}

FASTRNN_INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(-1, _mm256_loadu_epi16(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
#else
  return Vec{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
#endif
}

FASTRNN_INLINE void store(float* to, Vec v) {
  // Unlike memcpy, a typed store does not make the compiler reload pointers and sizes after it.
  using Unaligned = float __attribute__((vector_size(sizeof(Vec)), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = v;
}

// Each lane, rounded to bfloat16, in its low half.
FASTRNN_INLINE BitsVec bfloat16_bits(Vec v) {
  const BitsVec bits = BitsVec(v);
  return v != v ? BitsVec{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

FASTRNN_INLINE void store(BFloat16* to, Vec v) {
  const HalfVec halves = __builtin_convertvector(bfloat16_bits(v), HalfVec);
  memcpy(to, &halves, sizeof halves);
}

FASTRNN_INLINE void store(Float16* to, Vec v) {
#if defined(__AVX512F__)
  _mm256_storeu_epi16(to, _mm512_maskz_cvtps_ph(-1, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  for (int i = 0; i < kLanes; ++i) to[i] = narrow<Float16>(v[i]);
#endif
}

// Loads the first `count` lanes (all, if there are more) and zeroes the rest. count >= 0.
template <class T>
FASTRNN_INLINE Vec load(const T* from, int64_t count) {
  if (count >= kLanes) [[likely]]
    return load(from);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    return _mm256_maskload_ps(from, __m256i(lane_numbers() < int(count)));
#endif
  T lanes[kLanes] = {};
#ifdef __AVX512F__
  _mm256_storeu_epi16(lanes, _mm256_maskz_loadu_epi16((1u << count) - 1, from));
#else
  std::copy_n(from, count, lanes);
#endif
  return load(lanes);
}

// Stores the first `count` lanes (all, if there are more). count >= 0.
template <class T>
FASTRNN_INLINE void store(T* to, Vec v, int64_t count) {
  if (count >= kLanes) [[likely]]
    return store(to, v);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    return _mm256_maskstore_ps(to, __m256i(lane_numbers() < int(count)), v);
#endif
  T lanes[kLanes];
  store(lanes, v);
#ifdef __AVX512F__
  _mm256_mask_storeu_epi16(to, (1u << count) - 1, _mm256_loadu_epi16(lanes));
#else
  std::copy_n(lanes, count, to);
#endif
}

// Both return `b` where either is NaN.
#if defined(__AVX512F__)
FASTRNN_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(-1, a, b); }
FASTRNN_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(-1, a, b); }
#elif defined(__AVX2__)
FASTRNN_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
FASTRNN_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
FASTRNN_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
FASTRNN_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

// Bit i says whether a[i] > b.
FASTRNN_INLINE uint32_t lanes_above(IntVec a, int32_t b) {
#if defined(__AVX512F__)
  return _mm512_cmpgt_epi32_mask(__m512i(a), _mm512_set1_epi32(b));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vec(a > b));
#else
  const IntVec bits = (a > b) & IntVec{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Combines all lanes, in a fixed order.
template <int Distance = kLanes / 2, class Combine>
FASTRNN_INLINE float reduce(Vec v, Combine combine) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    constexpr auto partner = [](int i) { return i ^ Distance; };
    return reduce<Distance / 2>(combine(v, shuffle<partner>(v, v)), combine);
  }
}

FASTRNN_INLINE float sum(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return a + b; });
}

// For i and j that are Distance apart, swaps the off-diagonal blocks of the 2 x 2 block matrix.
template <int Distance>
FASTRNN_INLINE void swap_blocks(Vec& i, Vec& j) {
  constexpr auto low = [](int n) { return n & Distance ? kLanes + n - Distance : n; };
  constexpr auto high = [](int n) { return n & Distance ? kLanes + n : n + Distance; };
  const Vec first = shuffle<low>(i, j);
  j = shuffle<high>(i, j);
  i = first;
}

template <int Distance = kLanes / 2>
FASTRNN_INLINE void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & Distance)) swap_blocks<Distance>(rows[i], rows[i + Distance]);
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(rows);
}

// The vector whose lane i is the sum of rows[i]. Overwrites `rows`.
template <int Distance = kLanes / 2>
FASTRNN_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < Distance; ++i) {
    swap_blocks<Distance>(rows[i], rows[i + Distance]);
    rows[i] += rows[i + Distance];
  }
  if constexpr (Distance > 1) return sum_each<Distance / 2>(rows);
  return rows[0];
}

}  // namespace fastrnn
