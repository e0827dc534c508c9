// The innermost instruction of a frozen matmul, for each format and kind of processor.
//
// A dot takes a word of weights in kParts parts, and a row has one word for each part.
//
//   Sum                        The accumulator.
//   part(words, p)             Part p of a vector of words.
//   add(sum, factor, part)     Adds their products. `factor` is a row's word, in every lane.
//   put(to, k, values)         Writes a row's entries from k on. For int8 they are whole numbers.
//   kZeroPoint                 What `put` adds to each, for an instruction that wants it unsigned.
//
// Instructions beyond the build's own are in assembly, so the compiler cannot use them elsewhere.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "common/weight_format.h"
#include "cpu/gemm/bfloat16_dot.h"

namespace fastrnn {

// For dots that multiply floats.
struct FloatDot {
  using Sum = Vec;
  static constexpr int kZeroPoint = 0;

  static FASTRNN_INLINE Vec add(Vec sum, Vec factor, Vec part) { return sum + factor * part; }
  static FASTRNN_INLINE void put(float* to, int64_t k, Vec values) { store(to + k, values); }
};

struct Float32Dot : FloatDot {
  static constexpr WeightFormat kFormat = WeightFormat::kFloat32;
  static constexpr int kParts = 1;

  static FASTRNN_INLINE Vec part(Vec words, int) { return words; }
};

struct WidenedBFloat16Dot : FloatDot {
  static constexpr WeightFormat kFormat = WeightFormat::kBFloat16;
  static constexpr int kParts = 2;

  static FASTRNN_INLINE Vec part(Vec words, int p) {
    return Vec(p ? BitsVec(words) & 0xffff0000 : BitsVec(words) << 16);
  }
  static FASTRNN_INLINE void put(float* to, int64_t k, Vec values) {
    BFloat16 rounded[kLanes];
    store(rounded, values);
    store(to + k, load(rounded));
  }
};

#ifdef __AVX512F__
struct NativeBFloat16Dot : FloatDot {
  static constexpr WeightFormat kFormat = WeightFormat::kBFloat16;
  static constexpr int kParts = 1;

  static bool available() { return uses_bfloat16_dot(DType::kBFloat16); }
  static FASTRNN_INLINE Vec part(Vec words, int) { return words; }
  static FASTRNN_INLINE Vec add(Vec sum, Vec factor, Vec part) {
    return add_pair_products(sum, factor, part);
  }
  static FASTRNN_INLINE void put(float* to, int64_t k, Vec values) {
    const Vec rounded = round_both(values, values);
    memcpy(to + k / 2, &rounded, sizeof rounded / 2);
  }
};
#else
struct NativeBFloat16Dot : WidenedBFloat16Dot {
  static bool available() { return false; }
};
#endif

#ifdef __x86_64__
// Bytes widen to 16 bits, even ones and then odd ones. `pmaddubsw` is no faster, and it saturates.
struct WidenedInt8Dot {
  using Sum = IntVec;
  using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));
  static constexpr WeightFormat kFormat = WeightFormat::kInt8;
  static constexpr int kParts = 2, kZeroPoint = 0;

  static FASTRNN_INLINE Vec part(Vec words, int p) {
    return Vec((p ? Shorts(words) : Shorts(words) << 8) >> 8);
  }
  static FASTRNN_INLINE IntVec add(IntVec sum, Vec factor, Vec part) {
#if defined(__AVX512F__)
    sum += IntVec(_mm512_madd_epi16(__m512i(factor), __m512i(part)));
#elif defined(__AVX2__)
    sum += IntVec(_mm256_madd_epi16(__m256i(factor), __m256i(part)));
#else
    sum += IntVec(_mm_madd_epi16(__m128i(factor), __m128i(part)));
#endif
    asm("" : "+v"(sum));  // Reordering the additions would take more registers than there are.
    return sum;
  }
  static FASTRNN_INLINE void put(float* to, int64_t k, Vec values) {
    constexpr auto evens_first = [](int i) { return (i & ~3) | (i & 1) << 1 | (i & 2) >> 1; };
    const IntVec whole = __builtin_convertvector(shuffle<evens_first>(values, values), IntVec);
    const HalfVec halves = __builtin_convertvector(whole, HalfVec);
    memcpy(to + k / 2, &halves, sizeof halves);
  }
};
#else
struct WidenedInt8Dot : FloatDot {
  static constexpr WeightFormat kFormat = WeightFormat::kInt8;
  static constexpr int kParts = 4;

  static FASTRNN_INLINE Vec part(Vec words, int p) {
    return __builtin_convertvector(IntVec(BitsVec(words) << (24 - 8 * p)) >> 24, Vec);
  }
};
#endif

#if defined(__AVX2__) || (defined(__aarch64__) && defined(__linux__))
// VNNI, or Arm's dot product.
struct NativeInt8Dot {
  using Sum = IntVec;
  static constexpr WeightFormat kFormat = WeightFormat::kInt8;
  static constexpr int kParts = 1, kZeroPoint = kLanes > 4 ? 128 : 0;

  static bool available() {
#if defined(__AVX512F__)
    return __builtin_cpu_supports("avx512vnni");
#elif defined(__AVX2__)
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;  // AVX-VNNI.
#else
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  }
  static FASTRNN_INLINE Vec part(Vec words, int) { return words; }
  static FASTRNN_INLINE IntVec add(IntVec sum, Vec factor, Vec part) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(factor), "v"(part));
#elif defined(__AVX2__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(factor), "x"(part));
#else
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum)
        : "w"(factor), "w"(part));
#endif
    return sum;
  }
  static FASTRNN_INLINE void put(float* to, int64_t k, Vec values) {
    const IntVec whole = __builtin_convertvector(values, IntVec) + kZeroPoint;
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(whole)),
                                           _mm256_extracti128_si256(__m256i(whole), 1));
    const __m128i bytes = _mm_packus_epi16(halves, halves);
#else
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    const Bytes bytes = __builtin_convertvector(whole, Bytes);
#endif
    memcpy(to + k / 4, &bytes, kLanes);
  }
};
#else
struct NativeInt8Dot : WidenedInt8Dot {
  static bool available() { return false; }
};
#endif

}  // namespace fastrnn
