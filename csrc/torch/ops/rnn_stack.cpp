#include "torch/ops/rnn_stack.h"

namespace fastrnn::boundary {

Stack::Stack(Call& call, const LayerSizes& first)
    : call_(call),
      first_(first),
      layers_(call[kLayers].integer),
      one_step_(call[kOneStep].integer),
      rows_{call[kLengths],
            call[kOffsets],
            call[kBatchSizes],
            call[kResets],
            1,
            call[kSteps].optional(),
            call[kBatchFirst].integer != 0} {
  const Tensor x = call[kX];
  require(x.dim() > 0 && x.size(-1) == first.x_width() && layers_ > 0);
  require(first.has_cell_state() || call[kC0].none);
  bool batched = true;
  if (one_step_) {
    require(x.dim() <= 2 && rows_.padded() && layers_ * first.directions == 1);
    batched = x.dim() == 2;
    rows_.steps = 1, rows_.batch = batched ? x.size(0) : 1;
  } else if (rows_.offsets) {
    rows_.batch = call.expect_offsets(rows_.offsets);
  } else if (const Tensor sizes = rows_.batch_sizes) {
    require(sizes.on_host() && sizes.dtype() == Scalar::kInt64 && sizes.numel() > 0);
    rows_.steps = sizes.numel(), rows_.batch = *sizes.data<int64_t>();
    require(rows_.batch <= x.size(0));
  } else {
    require(x.dim() >= 2);
    batched = x.dim() > 2;
    rows_.steps = x.size(batched && rows_.batch_first);
    rows_.batch = batched ? x.size(!rows_.batch_first) : 1;
  }
  rows_.settle(call, x.leading());

  const int64_t axes[] = {layers_ * first.directions, rows_.batch};
  const Sizes states = std::span(axes).subspan(one_step_, batched + !one_step_);
  call.expect(call[kH0], states, {first.h_width()});
  call.expect(call[kC0], states, {first.hidden});
  h0_ = call.dense(call[kH0]), c0_ = call.dense(call[kC0]);
  hn_ = call.empty(states, {first.h_width()});
  if (first.has_cell_state()) cn_ = call.empty(states, {first.hidden});
  tensors_.out = call.dense(x);
}

LayerSizes Stack::upper() const {
  LayerSizes sizes = first_;
  sizes.inputs = first_.directions * first_.h_width();
  return sizes;
}

Params Stack::prepare(int64_t layer) {
  const auto own = [&](Tensor states) { return call_.part(states, layer, layers_); };
  // A single step's output is its h_n. On a GPU two threads would write it.
  const Tensor out = one_step_ && !call_.on_gpu()
                         ? hn_
                         : call_.empty(call_[kX].tensor.leading(), {upper().inputs});
  tensors_ = {.x = tensors_.out,
              .h0 = own(h0_),
              .c0 = own(c0_),
              .out = out,
              .hn = own(hn_),
              .cn = own(cn_)};
  Params params{{"reverse", call_[kReverse].integer}, {"cached_tokens", 0}};
  rows_.describe(params);
  (layer ? upper() : first_).describe(params);
  tensors_.describe(params);
  return params;
}

namespace {

// Its last argument is the weights of all layers, in the order of `_flat_weights`.
FASTRNN_OP(rnn_stack) {
  if (!call.start(call[Stack::kX], Gpu::kCudaWithCublas)) return;
  const Arguments all = call[Stack::kCount].items;
  const int64_t layers = call[Stack::kLayers].integer, cell = call[Stack::kCell].integer;
  require(layers > 0 && all.size() % layers == 0 && uint64_t(cell) <= uint64_t(CellKind::kRnnRelu));
  const auto weights = [&, each = all.size() / layers](int64_t layer) {
    return all.subspan(layer * each, each);
  };
  const auto sizes = [&](int64_t layer) {
    return LayerSizes::of(call, CellKind(cell), weights(layer), call[Stack::kDirections].integer);
  };
  const LayerSizes first = sizes(0);
  if (!first.has_kernel(call) || first.inputs == 0) return;
  Stack stack(call, first);
  for (int64_t layer = 1; layer < layers; ++layer) require(sizes(layer) == stack.upper());
  const auto [out, hn, cn] = stack.run([&](int64_t layer, Params& params) {
    params.add({{"weights", call.dense_list(weights(layer))}});
    run_pass(call, "rnn_forward", params, false, false);
  });
  call.give({out, hn, cn});
}

}  // namespace
}  // namespace fastrnn::boundary
