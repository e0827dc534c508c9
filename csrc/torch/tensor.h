// A tensor as an op sees it. The `Call` that read or allocated it keeps it alive.
#pragma once

#include <initializer_list>
#include <span>

#include "common/dtype.h"
#include "torch/abi.h"

namespace fastrnn::boundary {

// The kernels' three dtypes come first, in the order of `DType`.
enum class Scalar {
  kFloat32,
  kBFloat16,
  kFloat16,
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kOther,
};

constexpr bool is_floating(Scalar dtype) { return dtype <= Scalar::kFloat16; }

constexpr int64_t size_of(Scalar dtype) {
  constexpr int8_t kBytes[] = {4, 2, 2, 1, 1, 2, 4, 8, 1, 2, 4, 8, 0};
  return kBytes[int(dtype)];
}

constexpr int kHost = -1;  // A device is this or the index of a GPU.
constexpr int kMostAxes = 64;

// Sizes or strides that live elsewhere. A braced list lasts until the end of its statement.
struct Sizes : std::span<const int64_t> {
  using span::span;
  Sizes(std::span<const int64_t> sizes) : span(sizes) {}
  Sizes(std::initializer_list<int64_t> sizes) : span(sizes.begin(), sizes.size()) {}

  int64_t product() const {
    int64_t total = 1;
    for (const int64_t size : *this) total *= size;
    return total;
  }
};

struct TensorInfo {
  Handle handle = nullptr;
  bool owns_handle = false;
  void* object = nullptr;  // The Python tensor that it was read from, if any.
  // A view has the handle of its base, and starts `view_offset` elements after it.
  bool is_view = false;
  int64_t view_offset = 0;

  char* data = nullptr;  // Null if there are no elements.
  int64_t dim = 0, numel = 1;
  const int64_t *sizes = nullptr, *strides = nullptr;
  Scalar dtype = Scalar::kOther;
  int device = kHost;
  bool contiguous = true;
  TensorInfo* older = nullptr;  // In its call's list.

  // Fills the rest in from `handle`. False if the kernels cannot read this tensor: for its layout,
  // device or dtype, or because its storage was freed.
  bool describe();
};

// Null stands for None.
class Tensor {
 public:
  Tensor(TensorInfo* info = nullptr) : info_(info) {}

  explicit operator bool() const { return info_; }
  TensorInfo* operator->() const { return info_; }

  int64_t dim() const { return info_->dim; }
  int64_t numel() const { return info_->numel; }
  Scalar dtype() const { return info_->dtype; }
  Sizes sizes() const { return std::span(info_->sizes, dim()); }
  Sizes leading() const { return sizes().first(dim() - 1); }
  // A negative axis counts from the end.
  int64_t size(int axis) const { return info_->sizes[axis < 0 ? axis + dim() : axis]; }
  int64_t stride(int axis) const { return info_->strides[axis < 0 ? axis + dim() : axis]; }

  bool on_host() const { return info_->device == kHost; }
  template <class T>
  T* data() const {
    return reinterpret_cast<T*>(info_->data);
  }

 private:
  TensorInfo* info_;
};

int32_t torch_code(Scalar dtype);

// A handle of this tensor that the caller owns.
Handle new_handle(Tensor tensor);

}  // namespace fastrnn::boundary
