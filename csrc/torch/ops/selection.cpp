// fastrnn/ops/selection.py has the schemas.
#include "torch/call.h"

namespace fastrnn::boundary {
namespace {

Sizes features(Tensor tokens) { return tokens.sizes().subspan(1); }

FASTRNN_OP(selection) {
  const Tensor values = call[0], offsets = call[1], groups = call[2];
  const Tensor indices = call[3], starts = call[4], ends = call[5];
  if (!call.start(values, Gpu::kTriton, true)) return;
  require(values.dim() > 0 && (indices ? groups && !starts && !ends : starts || ends));
  const int64_t rows = call.expect_offsets(offsets);
  const int64_t examples = groups ? call.expect_offsets(groups) : 1;
  const int64_t owners = indices ? examples : rows;
  const Tensor given = indices ? indices : starts ? starts : ends;
  call.expect(given, Scalar::kInt64, {owners, kAny});
  call.expect(ends, Scalar::kInt64, given.sizes());

  // The first kernel fills `sizes`. On a GPU it also leaves the second a tally.
  const Tensor sizes = call.allocate(kHost, Scalar::kInt64, {4});
  const Tensor out_groups = call.empty(Scalar::kInt64, {examples + 1});
  Params params{{"offsets", call.dense(offsets)},
                {"groups", call.dense(groups)},
                {"indices", call.dense(indices)},
                {"starts", call.dense(starts)},
                {"ends", call.dense(ends)},
                {"whole_rows", bool(indices)},
                {"tokens", values.size(0)},
                {"rows", rows},
                {"examples", examples},
                {"k", given.size(1)},
                {"sizes", sizes},
                {"out_groups", out_groups},
                {"tally", call.on_gpu() ? call.empty(Scalar::kInt64, {1 + 2 * owners}) : nullptr}};
  call.launch("selection_measure", params);

  const int64_t* found = sizes.data<int64_t>();
  const int64_t tokens = found[0], segments = found[1], longest = found[2], largest = found[3];
  const Tensor out = call.empty({tokens}, features(values));
  const Tensor out_offsets = call.empty(Scalar::kInt64, {segments + 1});
  const Tensor sources = call.empty(Scalar::kInt64, {segments});
  params.add({{"values", call.dense(values)},
              {"out", out},
              {"out_offsets", out_offsets},
              {"sources", sources},
              {"segments", segments},
              {"width", features(values).product()},
              {"element_bytes", size_of(values.dtype())}});
  call.launch("selection_forward", params);
  call.give(
      {out, out_offsets, out_groups, sources, call.empty(Scalar::kInt64, {longest, largest, 0})});
}

FASTRNN_OP(selection_backward) {
  const Tensor grad_out = call[0], sources = call[1], out_offsets = call[2];
  if (!call.start(grad_out, Gpu::kTriton)) return;
  require(grad_out.dim() > 0);
  call.expect(sources, Scalar::kInt64, {call.expect_offsets(out_offsets)});
  const Tensor grad = call.empty({call[3].integer}, features(grad_out));
  call.launch("selection_backward", {{"grad_out", call.dense(grad_out)},
                                     {"grad", grad},
                                     {"sources", call.dense(sources)},
                                     {"out_offsets", call.dense(out_offsets)},
                                     {"segments", sources.numel()},
                                     {"tokens", grad.size(0)},
                                     {"out_tokens", grad_out.size(0)},
                                     {"width", features(grad).product()}});
  call.give({grad});
}

}  // namespace
}  // namespace fastrnn::boundary
