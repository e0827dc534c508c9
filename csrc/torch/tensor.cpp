#include "torch/tensor.h"

#include <algorithm>
#include <array>

namespace fastrnn::boundary {
namespace {

const auto& torch_codes() {
  static const std::array codes{abi.aoti_torch_dtype_float32(), abi.aoti_torch_dtype_bfloat16(),
                                abi.aoti_torch_dtype_float16(), abi.aoti_torch_dtype_bool(),
                                abi.aoti_torch_dtype_int8(),    abi.aoti_torch_dtype_int16(),
                                abi.aoti_torch_dtype_int32(),   abi.aoti_torch_dtype_int64(),
                                abi.aoti_torch_dtype_uint8(),   abi.aoti_torch_dtype_uint16(),
                                abi.aoti_torch_dtype_uint32(),  abi.aoti_torch_dtype_uint64()};
  static_assert(codes.size() == size_t(Scalar::kOther));
  return codes;
}

}  // namespace

int32_t torch_code(Scalar dtype) { return torch_codes()[int(dtype)]; }

bool TensorInfo::describe() {
  int32_t layout, code, device_type;
  if (abi.aoti_torch_get_layout(handle, &layout) || layout != abi.strided) return false;
  abi.aoti_torch_get_dtype(handle, &code);
  dtype = Scalar(std::ranges::find(torch_codes(), code) - torch_codes().begin());
  abi.aoti_torch_get_device_type(handle, &device_type);
  if (dtype == Scalar::kOther || (device_type != abi.cpu && device_type != abi.cuda)) return false;
  if (device_type == abi.cuda) abi.aoti_torch_get_device_index(handle, &device);

  abi.aoti_torch_get_dim(handle, &dim);
  if (dim > kMostAxes || abi.aoti_torch_get_sizes(handle, const_cast<int64_t**>(&sizes)) ||
      abi.aoti_torch_get_strides(handle, const_cast<int64_t**>(&strides))) {
    return false;
  }
  int64_t last = 0;
  for (int64_t axis = dim - 1; axis >= 0; --axis) {
    contiguous &= sizes[axis] == 1 || strides[axis] == numel;
    numel *= sizes[axis];
    last += (sizes[axis] - 1) * strides[axis];
  }
  if (numel == 0) return contiguous = true;

  int64_t first, bytes;
  const void* address;
  if (abi.aoti_torch_get_storage_offset(handle, &first) ||
      abi.aoti_torch_get_storage_size(handle, &bytes) ||
      bytes < (first + last + 1) * size_of(dtype) ||
      abi.torch_get_const_data_ptr(handle, &address)) {
    return false;
  }
  data = static_cast<char*>(const_cast<void*>(address));
  // One of autograd's zero tensors has a storage without memory.
  return reinterpret_cast<int64_t>(data) != first * size_of(dtype);
}

Handle new_handle(Tensor tensor) {
  Handle handle;
  succeed(tensor->is_view
              ? abi.aoti_torch__reinterpret_tensor(tensor->handle, tensor->dim, tensor->sizes,
                                                   tensor->strides, tensor->view_offset, &handle)
              : abi.aoti_torch_new_tensor_handle(tensor->handle, &handle));
  return handle;
}

}  // namespace fastrnn::boundary
