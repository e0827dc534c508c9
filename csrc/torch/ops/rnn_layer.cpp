// Both passes of one recurrent layer. fastrnn/ops/rnn/layer.py has the schemas.
#include <algorithm>

#include "torch/ops/rnn.h"

namespace fastrnn::boundary {
namespace {

enum Slot {
  kX,
  kH0,
  kC0,
  kPeepholes,
  kWeights,
  kLengths,
  kOffsets,
  kBatchSizes,
  kResets,
  kStateMask,
  kBatch,
  kSteps,
  kBatchFirst,
  kDirections,
  kReverse,
  kReturnCells,
  kCachedTokens,
  kCache,
  kGradOut,
  kGradCells,
  kGradHn,
  kGradCn,
  kNeeds,
};

class Layer {
 public:
  Layer(Call& call, CellKind cell)
      : call_(call),
        x_(call[kX]),
        sizes_(LayerSizes::of(call, cell, call[kWeights].items, call[kDirections].integer)),
        rows_{call[kLengths],
              call[kOffsets],
              call[kBatchSizes],
              call[kResets],
              call[kBatch].integer,
              call[kSteps].optional(),
              call[kBatchFirst].integer != 0},
        returns_cells_(call[kReturnCells].integer),
        one_step_(x_.dim() == 2 && rows_.padded()),
        state_axes_{sizes_.directions, rows_.batch} {
    require(x_.dim() >= 2 && x_.size(-1) == sizes_.x_width() && call[kCachedTokens].integer >= 0);
    require(sizes_.has_cell_state() ||
            (call[kC0].none && call[kPeepholes].none && !returns_cells_));
    if (one_step_) {
      require(rows_.steps == 1 && sizes_.directions == 1 && !sizes_.projected && !returns_cells_);
      for (const Slot slot : {kPeepholes, kLengths, kResets, kStateMask}) require(call[slot].none);
    }
    call.expect(call[kH0], states(), {sizes_.h_width()});
    call.expect(call[kC0], states(), {sizes_.hidden});
    call.expect(call[kPeepholes], {sizes_.directions, 3, sizes_.hidden});
    call.expect(call[kStateMask], states(), {sizes_.h_width()});
    if (has_kernel()) rows_.settle(call, x_.leading());
  }

  bool has_kernel() const { return sizes_.has_kernel(call_); }

  LayerTensors forward(int64_t cached_tokens) {
    const int64_t directions = sizes_.directions, hidden = sizes_.hidden;
    LayerTensors t = inputs();
    t.hn = call_.empty(states(), {sizes_.h_width()});
    if (sizes_.has_cell_state()) t.cn = call_.empty(states(), {hidden});
    // A single step's output is its h_n. On a GPU two threads would write it.
    t.out = one_step_ && !call_.on_gpu() ? t.hn : call_.empty(x_.leading(), {out_width()});
    if (returns_cells_) t.cells = call_.empty(x_.leading(), {directions * hidden});
    const Tensor cache =
        call_.empty(Scalar::kFloat32, {directions, cached_tokens, sizes_.cached_parts(), hidden});
    if (cached_tokens) t.cache = cache;
    if (call_.on_gpu() && cached_tokens > rows_.count)
      call_.zero(cache);  // No token reaches its end.
    Params params = describe(t, cached_tokens);
    run_pass(call_, "rnn_forward", params, false, false);
    t.cache = cache;
    if (one_step_) t.out = nullptr;
    return t;
  }

  void backward() {
    const int64_t directions = sizes_.directions, hidden = sizes_.hidden;
    int64_t cached_tokens = call_[kCachedTokens].integer;
    call_.expect(call_[kCache], Scalar::kFloat32,
                 {directions, cached_tokens, sizes_.cached_parts(), hidden});
    const Tensor grad_out = upstream(kGradOut, !one_step_, x_.leading(), out_width());
    const Tensor grad_cells =
        upstream(kGradCells, returns_cells_, x_.leading(), directions * hidden);
    const Tensor grad_hn = upstream(kGradHn, true, states(), sizes_.h_width());
    const Tensor grad_cn = upstream(kGradCn, sizes_.has_cell_state(), states(), hidden);

    const Arguments weights = call_[kWeights].items;
    const std::span leaves = call_.make<Argument>(kWeights + weights.size());
    std::ranges::copy(weights, std::copy_n(call_.arguments.begin(), +kWeights, leaves.begin()));
    const std::span grads = allocate_gradients(call_, leaves, call_[kNeeds].items);

    LayerTensors t = inputs();
    // Nothing was cached in a module that was exported without gradients.
    t.cache =
        cached_tokens ? call_.dense(call_[kCache]) : forward(cached_tokens = rows_.count).cache;
    Params params = describe(t, cached_tokens);
    params.add({{"grad_out", grad_out},
                {"grad_cells", grad_cells},
                {"grad_hn", grad_hn},
                {"grad_cn", grad_cn},
                {"grad_x", grads[kX].tensor},
                {"grad_h0", grads[kH0].tensor},
                {"grad_c0", grads[kC0].tensor},
                {"grad_peepholes", grads[kPeepholes].tensor},
                {"grad_weights", call_.dense_list(grads.subspan(kWeights))}});
    if (!run_pass(call_, "rnn_backward", params, true, false)) {
      for (const Argument& grad : grads) call_.zero(grad);
    }
    give_gradients(call_, grads);
  }

 private:
  // The leading sizes of a state.
  Sizes states() const { return std::span(state_axes_).subspan(one_step_); }
  int64_t out_width() const { return sizes_.directions * sizes_.h_width(); }

  // The gradient of a result. One that the layer does not give is empty, and so is its gradient.
  Tensor upstream(Slot slot, bool given, Sizes leading, int64_t width) {
    call_.expect(call_[slot], given ? leading : Sizes{}, {given ? width : 0});
    return given ? call_.dense(call_[slot]) : nullptr;
  }

  LayerTensors inputs() {
    const auto dense = [&](Slot slot) { return call_.dense(call_[slot]); };
    return {dense(kX), dense(kH0), dense(kC0), dense(kPeepholes), dense(kStateMask)};
  }

  Params describe(const LayerTensors& tensors, int64_t cached_tokens) {
    Params params{{"reverse", call_[kReverse].integer}, {"cached_tokens", cached_tokens}};
    rows_.describe(params);
    sizes_.describe(params);
    tensors.describe(params);
    params.add({{"weights", call_.dense_list(call_[kWeights].items)}});
    return params;
  }

  Call& call_;
  const Tensor x_;
  const LayerSizes sizes_;
  Rows rows_;
  const bool returns_cells_, one_step_;
  const int64_t state_axes_[2];
};

void run_layer(Call& call, CellKind cell, bool backward) {
  if (!call.start(call[kX], Gpu::kCudaWithCublas)) return;
  Layer layer(call, cell);
  if (!layer.has_kernel()) return;
  if (backward) return layer.backward();
  const LayerTensors t = layer.forward(call[kCachedTokens].integer);
  call.give({call.or_empty(t.out), call.or_empty(t.cells), t.hn, call.or_empty(t.cn), t.cache});
}

#define FASTRNN_LAYER_OPS(name, cell)                                              \
  FASTRNN_OP_AS(name, [](Call& call) { run_layer(call, CellKind::cell, false); }); \
  FASTRNN_OP_AS(name##_backward, [](Call& call) { run_layer(call, CellKind::cell, true); })

FASTRNN_LAYER_OPS(lstm_layer, kLstm);
FASTRNN_LAYER_OPS(gru_layer, kGru);
FASTRNN_LAYER_OPS(rnn_tanh_layer, kRnnTanh);
FASTRNN_LAYER_OPS(rnn_relu_layer, kRnnRelu);

}  // namespace
}  // namespace fastrnn::boundary
