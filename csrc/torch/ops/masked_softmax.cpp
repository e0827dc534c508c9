// fastrnn/ops/masked_softmax.py has the schemas.
#include <algorithm>

#include "cpu/runtime/offsets.h"
#include "torch/call.h"

namespace fastrnn::boundary {
namespace {

// Checks the rows of `scores`, and describes them.
Params describe_rows(Call& call, Tensor scores, Tensor offsets, Tensor lengths) {
  require(scores.dim() > 0);
  int64_t rows = scores.leading().product(), width = scores.size(-1), rows_per_length = 1;
  if (offsets) {
    require(scores.dim() == 1 && !lengths);
    rows = call.expect_offsets(offsets), width = 0;
    if (rows == 0) call.check_on_host(offsets, scores.numel());
  } else if (lengths) {
    const int64_t axes = std::min(std::max<int64_t>(lengths.dim(), 1), scores.dim() - 1);
    call.expect(lengths, Scalar::kInt64, scores.sizes().first(axes));
    lengths = call.dense(lengths);
    if (rows) rows_per_length = rows / lengths.numel();
    // No kernel will read them.
    if (!rows && lengths.on_host())
      require_lengths(lengths.data<int64_t>(), lengths.numel(), width);
  }
  return {{"offsets", call.dense(offsets)},
          {"lengths", lengths},
          {"rows", rows},
          {"width", width},
          {"total", scores.numel()},
          {"rows_per_length", rows_per_length}};
}

// Row r of the scores has row r / rows_per_mask % mask_rows of the flags. The mask is expanded only
// along the axes that lie between two of its own.
void describe_mask(Call& call, Tensor mask, Sizes shape, Params& params) {
  const int64_t dim = shape.size(), missing = mask ? dim - mask.dim() : 0;
  int64_t first = dim - 1, stop = 0;
  if (mask) {
    require(missing >= 0);
    call.expect(mask, Scalar::kBool, mask.sizes());
    for (int64_t axis = missing; axis < dim; ++axis) {
      const int64_t size = mask.size(axis - missing);
      require(size == 1 || size == shape[axis]);
      if (size > 1 && axis < dim - 1) first = std::min(first, axis), stop = axis + 1;
    }
  }
  if (!mask || shape.product() == 0) {
    return params.add({{"mask", Tensor()}, {"rows_per_mask", 1}, {"mask_rows", 1}});
  }
  stop = std::max(stop, first);
  const auto span = [&](int64_t begin, int64_t end) {
    return Sizes(shape.subspan(begin, end - begin));
  };
  const int64_t mask_rows = span(first, stop).product();
  if (mask_rows * shape.back() != mask.numel()) {
    const std::span sizes = call.make<int64_t>(dim);
    for (int64_t axis = 0; axis < dim; ++axis) {
      sizes[axis] = (first <= axis && axis < stop) || axis == dim - 1 ? shape[axis] : 1;
    }
    const Tensor expanded = call.empty(Scalar::kBool, std::span<const int64_t>(sizes));
    call.assign(expanded, mask);
    mask = expanded;
  }
  params.add({{"mask", call.dense(mask)},
              {"rows_per_mask", span(stop, dim - 1).product()},
              {"mask_rows", mask_rows}});
}

FASTRNN_OP(masked_softmax) {
  const Tensor scores = call[0], offsets = call[1], mask = call[3];
  if (!call.start(scores, Gpu::kTriton)) return;
  require(!(offsets && mask));
  Params params = describe_rows(call, scores, offsets, call[2]);
  describe_mask(call, mask, scores.sizes(), params);
  const Tensor weights = call.empty(scores.sizes());
  params.add({{"scores", call.dense(scores)}, {"weights", weights}});
  call.launch("masked_softmax_forward", params);
  call.give({weights});
}

FASTRNN_OP(masked_softmax_backward) {
  const Tensor weights = call[0], grad = call[1];
  if (!call.start(weights, Gpu::kTriton)) return;
  call.expect(grad, weights.sizes());
  Params params = describe_rows(call, weights, call[2], call[3]);
  const Tensor grad_scores = call.empty(weights.sizes());
  params.add(
      {{"weights", call.dense(weights)}, {"grad", call.dense(grad)}, {"grad_scores", grad_scores}});
  call.launch("masked_softmax_backward", params);
  call.give({grad_scores});
}

}  // namespace
}  // namespace fastrnn::boundary
