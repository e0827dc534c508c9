// The copies of lengths, offsets and masks that a backward pass reads. fastrnn/_saved_indices.py
// has the schemas.
#include "torch/backend.h"
#include "torch/call.h"

namespace fastrnn::boundary {
namespace {

FASTRNN_OP(copy) { call.give({call.copy(call[0], call[0].tensor.dtype())}); }

// Copying these takes less time than finding out whether they are private already.
constexpr int64_t kFewBytes = 16 << 10;

FASTRNN_OP(copy_small_indices) {
  const std::span items = call[0].items;
  for (const Tensor tensor : items) {
    if (!tensor || is_floating(tensor.dtype())) continue;
    const int64_t bytes = tensor.numel() * size_of(tensor.dtype());
    if (!tensor.on_host() || backend.host_is_gpu || bytes > kFewBytes) return;
  }
  for (Argument& item : items) {
    const Tensor tensor = item;
    if (tensor && !is_floating(tensor.dtype())) item.tensor = call.copy(tensor, tensor.dtype());
  }
  call.results = call.arguments;
}

}  // namespace
}  // namespace fastrnn::boundary
