// A pointer whose element type is known only at run time, for kernels too large to compile for
// each.
#pragma once

#include "cpu/simd/vector.h"

namespace fastrnn {

class Elements {
 public:
  Elements(std::nullptr_t = nullptr) {}
  Elements(void* data, DType dtype) : data_(static_cast<char*>(data)), dtype_(dtype) {}

  explicit operator bool() const { return data_; }
  int64_t bytes(int64_t count) const { return count << (dtype_ == DType::kFloat32 ? 2 : 1); }
  Elements operator+(int64_t count) const { return {data_ + bytes(count), dtype_}; }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }

  // Calls body(typed pointer).
  template <class Body>
  FASTRNN_INLINE auto visit(Body body) const {
    if (dtype_ == DType::kFloat32) [[likely]]
      return body(as<float>());
    return dtype_ == DType::kBFloat16 ? body(as<BFloat16>()) : body(as<Float16>());
  }

 private:
  char* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
};

FASTRNN_INLINE Vec load(Elements from, int64_t count) {
  return from.visit([=](auto* typed) __attribute__((always_inline)) { return load(typed, count); });
}

FASTRNN_INLINE void store(Elements to, Vec v, int64_t count) {
  to.visit([=](auto* typed) __attribute__((always_inline)) { store(typed, v, count); });
}

// Copies between any two element types.
template <class From, class To>
FASTRNN_INLINE void convert(From from, int64_t count, To to) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
}

}  // namespace fastrnn
