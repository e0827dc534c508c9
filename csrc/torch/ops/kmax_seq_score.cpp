// fastrnn/ops/kmax_seq_score.py has the schemas.
#include "common/kmax.h"
#include "torch/call.h"

namespace fastrnn::boundary {
namespace {

Params describe(Call& call, Tensor scores, Tensor offsets, Tensor values, Tensor indices) {
  return {{"scores", call.dense(scores)}, {"offsets", call.dense(offsets)},
          {"values", call.dense(values)}, {"indices", call.dense(indices)},
          {"tokens", scores.numel()},     {"rows", indices.size(0)},
          {"k", indices.size(1)},         {"summaries", Tensor()}};
}

FASTRNN_OP(kmax_seq_score) {
  const Tensor scores = call[0], offsets = call[1];
  const int64_t k = call[2].integer;
  if (!call.start(scores, Gpu::kCuda)) return;
  require(scores.dim() == 1 && 0 <= k && k <= kLargestK);
  const int64_t rows = call.expect_offsets(offsets);
  const Tensor values = call.empty({rows, k}), indices = call.empty(Scalar::kInt64, {rows, k});
  if (k == 0 || rows == 0) {
    call.check_on_host(offsets, scores.numel());
    return call.give({values, indices});
  }
  Params params = describe(call, scores, offsets, values, indices);
  if (const int64_t keys = call.on_gpu() ? call.launch("kmax_seq_score_workspace", params) : 0) {
    params.set("summaries", call.empty(Scalar::kInt64, {keys}));
  }
  call.launch("kmax_seq_score_forward", params);
  call.give({values, indices});
}

FASTRNN_OP(kmax_seq_score_backward) {
  const Tensor grad = call[0], indices = call[1], offsets = call[2];
  if (!call.start(grad, Gpu::kCuda)) return;
  call.expect(indices, Scalar::kInt64, {call.expect_offsets(offsets), kAny});
  call.expect(grad, indices.sizes());
  const Tensor grad_scores = call.empty({call[3].integer});
  if (call.on_gpu() || indices.numel() == 0) call.zero(grad_scores);
  if (indices.numel()) {
    call.launch("kmax_seq_score_backward", describe(call, grad_scores, offsets, grad, indices));
  } else {
    call.check_on_host(offsets, grad_scores.numel());
  }
  call.give({grad_scores});
}

}  // namespace
}  // namespace fastrnn::boundary
