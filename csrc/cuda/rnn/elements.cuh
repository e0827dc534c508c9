// Loads and stores of tensors whose element type is known only at run time.
#pragma once

#include "cuda/runtime/device.cuh"

namespace fastrnn::rnn {

// The element type is a run-time value, which keeps the kernels few. The hot loops branch on it
// once for all their loads or stores: `body` gets a value of the type.
template <class Body>
FASTRNN_DEVICE void with_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) {
    body(float{});
  } else if (dtype == DType::kBFloat16) {
    body(BFloat16{});
  } else {
    body(Float16{});
  }
}

// A load and its conversion are separate, so that a prefetch does not wait for memory.
FASTRNN_DEVICE uint32_t load_bits(const void* tensor, int64_t index, DType dtype) {
  return dtype == DType::kFloat32 ? static_cast<const uint32_t*>(tensor)[index]
                                  : static_cast<const uint16_t*>(tensor)[index];
}

FASTRNN_DEVICE float widen_bits(uint32_t bits, DType dtype) {
  return dtype == DType::kFloat16 ? widen(Float16{uint16_t(bits)})
                                  : bit_cast<float>(bits << (dtype == DType::kFloat32 ? 0 : 16));
}

FASTRNN_DEVICE float load(const void* tensor, int64_t index, DType dtype, float absent = 0) {
  return tensor ? widen_bits(load_bits(tensor, index, dtype), dtype) : absent;
}

// Stores packet `index` of a tensor of T, if it is `wanted`.
template <class T, class... Floats>
FASTRNN_DEVICE void store_as(bool wanted, void* tensor, int64_t index, Floats... values) {
  using Item = Packet<T, sizeof...(values)>;
  store_if(wanted, static_cast<Item*>(tensor) + index, Item{narrow<T>(values)...});
}

// Does nothing if the tensor is null.
FASTRNN_DEVICE void store(void* tensor, int64_t index, DType dtype, float value) {
  if (tensor) with_type(dtype, [&]<class T>(T) { store_as<T>(true, tensor, index, value); });
}

}  // namespace fastrnn::rnn
