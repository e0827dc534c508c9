// The functions of torch's stable C ABI that we call. They are looked up when the module loads, so
// the build needs no torch. tests/pytorch/test_boundary.py checks them against torch's headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

struct AtenTensorOpaque;
struct CUDAGuardOpaque;
struct StableListOpaque;
struct StringOpaque;
struct TorchLibraryOpaque;

namespace fastrnn::boundary {

using Handle = AtenTensorOpaque*;
using BoxedKernel = void (*)(uint64_t* stack, uint64_t arguments, uint64_t results);

// The release whose layout of a boxed call's stack we use.
constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{11} << 48;

// X(result, name, parameters...). Where a function can fail, it returns zero for success.
#define FASTRNN_TORCH_FUNCTIONS(X)                                                                \
  X(int32_t, aoti_torch_device_type_cpu)                                                          \
  X(int32_t, aoti_torch_device_type_cuda)                                                         \
  X(int32_t, aoti_torch_layout_strided)                                                           \
  X(int32_t, aoti_torch_dtype_float32)                                                            \
  X(int32_t, aoti_torch_dtype_bfloat16)                                                           \
  X(int32_t, aoti_torch_dtype_float16)                                                            \
  X(int32_t, aoti_torch_dtype_bool)                                                               \
  X(int32_t, aoti_torch_dtype_int8)                                                               \
  X(int32_t, aoti_torch_dtype_int16)                                                              \
  X(int32_t, aoti_torch_dtype_int32)                                                              \
  X(int32_t, aoti_torch_dtype_int64)                                                              \
  X(int32_t, aoti_torch_dtype_uint8)                                                              \
  X(int32_t, aoti_torch_dtype_uint16)                                                             \
  X(int32_t, aoti_torch_dtype_uint32)                                                             \
  X(int32_t, aoti_torch_dtype_uint64)                                                             \
  X(bool, aoti_torch_grad_mode_is_enabled)                                                        \
  X(int32_t, torch_get_num_threads, uint32_t*)                                                    \
  X(int32_t, aoti_torch_get_layout, Handle, int32_t*)                                             \
  X(int32_t, aoti_torch_get_dtype, Handle, int32_t*)                                              \
  X(int32_t, aoti_torch_get_device_type, Handle, int32_t*)                                        \
  X(int32_t, aoti_torch_get_device_index, Handle, int32_t*)                                       \
  X(int32_t, aoti_torch_get_dim, Handle, int64_t*)                                                \
  X(int32_t, aoti_torch_get_sizes, Handle, int64_t**)                                             \
  X(int32_t, aoti_torch_get_strides, Handle, int64_t**)                                           \
  X(int32_t, aoti_torch_get_storage_offset, Handle, int64_t*)                                     \
  X(int32_t, aoti_torch_get_storage_size, Handle, int64_t*)                                       \
  X(int32_t, torch_get_const_data_ptr, Handle, const void**)                                      \
  X(int32_t, aoti_torch_empty_strided, int64_t, const int64_t*, const int64_t*, int32_t, int32_t, \
    int32_t, Handle*)                                                                             \
  X(int32_t, aoti_torch__reinterpret_tensor, Handle, int64_t, const int64_t*, const int64_t*,     \
    int64_t, Handle*)                                                                             \
  X(int32_t, aoti_torch_new_tensor_handle, Handle, Handle*)                                       \
  X(int32_t, aoti_torch_delete_tensor_object, Handle)                                             \
  X(int32_t, aoti_torch_copy_, Handle, Handle, int32_t)                                           \
  X(int32_t, aoti_torch_zero_, Handle)                                                            \
  X(int32_t, torch_call_dispatcher, const char*, const char*, uint64_t*, uint64_t)                \
  X(int32_t, aoti_torch_library_init_impl, const char*, const char*, const char*, uint32_t,       \
    TorchLibraryOpaque**)                                                                         \
  X(int32_t, torch_library_impl, TorchLibraryOpaque*, const char*, BoxedKernel, uint64_t)         \
  X(int32_t, torch_new_list_reserve_size, size_t, StableListOpaque**)                             \
  X(int32_t, torch_list_size, StableListOpaque*, size_t*)                                         \
  X(int32_t, torch_list_get_item, StableListOpaque*, size_t, uint64_t*)                           \
  X(int32_t, torch_list_push_back, StableListOpaque*, uint64_t)                                   \
  X(int32_t, torch_delete_list, StableListOpaque*)                                                \
  X(int32_t, torch_string_c_str, StringOpaque*, const char**)                                     \
  X(int32_t, torch_delete_string, StringOpaque*)

// Null in a torch that was built without CUDA.
#define FASTRNN_TORCH_CUDA_FUNCTIONS(X)                                \
  X(int32_t, aoti_torch_create_cuda_guard, int32_t, CUDAGuardOpaque**) \
  X(int32_t, aoti_torch_delete_cuda_guard, CUDAGuardOpaque*)           \
  X(int32_t, aoti_torch_get_current_cuda_stream, int32_t, void**)      \
  X(int32_t, torch_get_current_cuda_blas_handle, void**)

// Null in the oldest releases that we support.
#define FASTRNN_TORCH_RECENT_FUNCTIONS(X)                     \
  X(int32_t, torch_tensor_from_pyobject, void*, Handle*)      \
  X(int32_t, torch_tensor_to_pyobject, Handle, void*, void**) \
  X(int32_t, torch_is_neg, Handle, bool*)

struct Abi {
#define FASTRNN_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
  FASTRNN_TORCH_FUNCTIONS(FASTRNN_MEMBER)
  FASTRNN_TORCH_CUDA_FUNCTIONS(FASTRNN_MEMBER)
  FASTRNN_TORCH_RECENT_FUNCTIONS(FASTRNN_MEMBER)
#undef FASTRNN_MEMBER

  // THPVariable_Wrap, for releases without torch_tensor_to_pyobject.
  void* (*wrap_tensor)(Handle);
  int32_t cpu, cuda, strided;
};

inline Abi abi;

// Fills `abi` from the loaded library at `path` and those that it depends on.
void load_abi(const char* path);

inline void succeed(int32_t status) {
  if (status) throw std::runtime_error("fastrnn: a call of torch's C interface failed");
}

}  // namespace fastrnn::boundary
