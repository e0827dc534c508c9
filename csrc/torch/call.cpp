#include "torch/call.h"

#include <algorithm>

#include "cpu/runtime/offsets.h"
#include "torch/backend.h"

namespace fastrnn::boundary {

Call::~Call() {
  for (TensorInfo* info = newest_; info; info = info->older) discard(info);
  for (Kept* kept = kept_; kept; kept = kept->older) kept->release(kept->thing);
}

TensorInfo* Call::track(Handle handle, bool owned) {
  TensorInfo* info = make<TensorInfo>(1).data();
  info->handle = handle;
  info->owns_handle = owned;
  info->older = newest_;
  return newest_ = info;
}

void Call::discard(Tensor tensor) {
  if (tensor->owns_handle) abi.aoti_torch_delete_tensor_object(tensor->handle);
  tensor->owns_handle = false;
}

bool Call::start(Tensor like, Gpu gpu, bool only_copies) {
  start(like);
  gpu_ = gpu;
  on_gpu_ = device_ != kHost || backend.host_is_gpu;
  if (!(is_floating(dtype_) || only_copies) || !backend.ready(device_, gpu != Gpu::kTriton)) {
    return false;
  }
  if (device_ == kHost) return true;
  CUDAGuardOpaque* guard;
  succeed(abi.aoti_torch_create_cuda_guard(device_, &guard));
  keep(guard,
       [](void* it) { abi.aoti_torch_delete_cuda_guard(static_cast<CUDAGuardOpaque*>(it)); });
  return true;
}

void Call::expect(Tensor tensor, Scalar dtype, Sizes head, Sizes tail) const {
  if (!tensor) return;
  require(tensor.dtype() == dtype && tensor->device == device_ &&
          size_t(tensor.dim()) == head.size() + tail.size());
  const int64_t* actual = tensor->sizes;
  for (const Sizes& part : {head, tail}) {
    for (const int64_t size : part) require(*actual++ == size || size == kAny);
  }
}

int64_t Call::expect_offsets(Tensor offsets, int64_t rows) const {
  expect(offsets, Scalar::kInt64, {kAny});
  require(offsets.numel() > 0 && (rows == kAny || offsets.numel() - 1 == rows));
  return offsets.numel() - 1;
}

void Call::check_on_host(Tensor offsets, int64_t total) {
  const int64_t rows = offsets.numel() - 1;
  require_in_bounds(rows > 0 || total == 0);
  if (offsets.on_host()) require_offsets(dense(offsets).data<int64_t>(), rows, total);
}

Tensor Call::allocate(int device, Scalar dtype, Sizes head, Sizes tail) {
  const int64_t dim = head.size() + tail.size();
  int64_t *sizes = make<int64_t>(2 * dim).data(), *strides = sizes + dim;
  std::ranges::copy(tail, std::ranges::copy(head, sizes).out);
  int64_t numel = 1, stride = 1, bytes;
  for (int64_t axis = dim - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    require(sizes[axis] >= 0 &&
            !__builtin_mul_overflow(stride, std::max<int64_t>(sizes[axis], 1), &stride));
    numel *= sizes[axis];
  }
  require(!__builtin_mul_overflow(numel, size_of(dtype), &bytes));

  Handle handle;
  const auto attempt = [&] {
    return abi.aoti_torch_empty_strided(dim, sizes, strides, torch_code(dtype),
                                        device == kHost ? abi.cpu : abi.cuda, device, &handle);
  };
  if (attempt()) {
    backend.raise_if_out_of_memory(device, bytes);
    succeed(attempt());
  }
  TensorInfo* info = track(handle, true);
  info->dim = dim, info->numel = numel, info->sizes = sizes, info->strides = strides;
  info->dtype = dtype, info->device = device;
  if (numel == 0) return info;
  const void* address;
  succeed(abi.torch_get_const_data_ptr(handle, &address));
  info->data = static_cast<char*>(const_cast<void*>(address));
  if (poisons_fresh_memory && device == kHost) {
    memset(info->data, is_floating(dtype) || dtype == Scalar::kUInt8 ? 0xff : 0x7f, bytes);
  }
  return info;
}

void Call::assign(Tensor to, Tensor from) {
  // For a few kilobytes, torch takes longer to plan a copy than this takes to make it.
  constexpr int64_t kMostSerialElements = 1 << 15;
  if (!on_gpu_ && to.on_host() && from.on_host() && to->contiguous && to.dtype() == from.dtype() &&
      to.numel() <= kMostSerialElements) {
    const int64_t size = size_of(to.dtype());
    if (from->contiguous && from.numel() == to.numel()) {
      std::copy_n(from->data, to.numel() * size, to->data);
      return;
    }
    // As the gradient of a sum is.
    const auto repeats = [&](int64_t stride) { return stride == 0; };
    if (size == 4 && to.numel() &&
        std::all_of(from->strides, from->strides + from.dim(), repeats)) {
      std::fill_n(to.data<int32_t>(), to.numel(), *from.data<int32_t>());
      return;
    }
  }
  const TensorInfo* handles[] = {track(new_handle(to), true), track(new_handle(from), true)};
  succeed(abi.aoti_torch_copy_(handles[0]->handle, handles[1]->handle, false));
  for (const TensorInfo* handle : handles) discard(const_cast<TensorInfo*>(handle));
}

Tensor Call::copy(Tensor tensor, Scalar dtype) {
  const Tensor result = allocate(tensor->device, dtype, tensor.sizes());
  assign(result, tensor);
  return result;
}

Tensor Call::on_host(Tensor tensor) {
  if (tensor.on_host()) return dense(tensor);
  const Tensor result = allocate(kHost, tensor.dtype(), tensor.sizes());
  assign(result, tensor);
  return result;
}

Tensor Call::zero(Tensor tensor) {
  if (tensor && tensor.numel()) succeed(abi.aoti_torch_zero_(tensor->handle));
  return tensor;
}

void Call::multiply(Tensor a, Tensor b, Tensor out) {
  const auto boxed = [](Tensor tensor) { return reinterpret_cast<uint64_t>(new_handle(tensor)); };
  uint64_t stack[] = {boxed(a), boxed(b), boxed(out)};
  succeed(abi.torch_call_dispatcher("aten::mul", "out", stack, kAbiVersion));
  abi.aoti_torch_delete_tensor_object(reinterpret_cast<Handle>(stack[0]));
}

Tensor Call::part(Tensor tensor, int64_t index, int64_t count) {
  if (!tensor || count == 1) return tensor;
  static constexpr int64_t kUnitStride = 1;
  TensorInfo* view = track(tensor->handle, false);
  view->is_view = true;
  view->dim = 1, view->numel = tensor.numel() / count;
  view->sizes = &view->numel, view->strides = &kUnitStride;
  view->dtype = tensor.dtype(), view->device = tensor->device;
  view->view_offset = tensor->view_offset + index * view->numel;
  view->data = tensor->data + index * view->numel * size_of(view->dtype);
  return view;
}

int64_t Call::launch(std::string_view kernel, Params& params) {
  if (on_gpu_ && gpu_ < Gpu::kCuda) return launch_triton(kernel, params), 0;
  const bool again = std::exchange(params.has_settings, true);
  if (!again && on_gpu_) {
    void *stream = nullptr, *blas = nullptr;
    if (device_ != kHost) succeed(abi.aoti_torch_get_current_cuda_stream(device_, &stream));
    if (device_ != kHost && gpu_ == Gpu::kCudaWithCublas) blas = backend.cublas_handle();
    params.add({{"device", std::max(device_, 0)},
                {"stream", reinterpret_cast<int64_t>(stream)},
                {"blas", reinterpret_cast<int64_t>(blas)},
                {"dtype", dtype_}});
  } else if (!again) {
    uint32_t threads;
    succeed(abi.torch_get_num_threads(&threads));
    params.add({{"threads", threads}, {"dtype", dtype_}});
  }
  return (on_gpu_ ? backend.cuda : backend.cpu).launch(kernel, params);
}

void Call::launch_triton(std::string_view kernel, const Params& params) {
  backend.triton.launch(kernel, params);
}

void Call::give(std::initializer_list<Tensor> tensors) {
  results = make<Argument>(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) results[i].tensor = tensors.begin()[i];
}

void Call::give_list(Arguments tensors) {
  const std::span<Argument> items = make<Argument>(tensors.size());
  const auto given = [](const Argument& item) { return bool(item.tensor); };
  const auto end = std::ranges::copy_if(tensors, items.begin(), given).out;
  results = make<Argument>(1);
  results[0].items = {items.begin(), end};
}

}  // namespace fastrnn::boundary
