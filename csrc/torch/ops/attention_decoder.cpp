// fastrnn/ops/attention_decoder.py has the schemas. The decoder's cell is an LSTM layer over ragged
// rows whose input, [x, o], is completed step by step, so its kernels take a layer's arguments too.
#include "torch/ops/masked_attention.h"
#include "torch/ops/rnn.h"

namespace fastrnn::boundary {
namespace {

enum Slot {
  kX,
  kKeys,
  kValues,
  kH0,
  kC0,
  kWeightIh,
  kWeightHh,
  kBiasIh,
  kBiasHh,
  kWeightCombine,
  kTargetOffsets,
  kSourceOffsets,
  kKeep,
  kKeepScale,
  kSteps,
  kCached,
  kCache,
  kGradOut,
  kNeeds,
};
constexpr int kLeaves = kTargetOffsets, kCellWeights = kWeightCombine - kWeightIh;

// For each token, the four gates, c, and the output before dropout.
constexpr int64_t kCachedParts = 6;

class Decoder {
 public:
  explicit Decoder(Call& call) : call_(call) {
    const Tensor x = call[kX], weight_hh = call[kWeightHh], keys = call[kKeys];
    require(x.dim() == 2 && weight_hh.dim() == 2 && weight_hh.size(1) > 0);
    tokens_ = x.size(0), hidden_ = weight_hh.size(1);
    const int64_t gates = 4 * hidden_, batch = call.expect_offsets(call[kTargetOffsets]);
    call.expect_offsets(call[kSourceOffsets], batch);
    call.expect(keys, {kAny, hidden_});
    call.expect(call[kValues], keys.sizes());
    for (const Slot slot : {kH0, kC0}) call.expect(call[slot], {batch, hidden_});
    call.expect(call[kWeightIh], {gates, x.size(1) + hidden_});
    call.expect(weight_hh, {gates, hidden_});
    for (const Slot slot : {kBiasIh, kBiasHh}) call.expect(call[slot], {gates});
    call.expect(call[kWeightCombine], {hidden_, hidden_});
    call.expect(call[kKeep], Scalar::kBool, {tokens_, hidden_});
    if (batch == 0) call.check_on_host(call[kSourceOffsets], keys.size(0));

    rows_ = {.offsets = call[kTargetOffsets], .batch = batch, .steps = call[kSteps].optional()};
    rows_.settle(call, x.leading());
    for (int slot = 0; slot <= kKeep; ++slot)
      given_[slot] = call.dense_as(call[slot], kernel_dtype(call));
  }

  // The output, in the kernels' dtype, and the cache.
  std::pair<Tensor, Tensor> forward(bool cached) {
    const Tensor out = each_token();
    const Tensor cache =
        call_.empty(Scalar::kFloat32, {kCachedParts, cached ? tokens_ : 0, hidden_});
    Params params = describe(out, cached ? cache : nullptr);
    params.add({{"h", call_.on_gpu() ? each_token() : nullptr}, {"grad_u", Tensor()}});
    run_pass(call_, "attention_decoder_forward", params, false, true);
    return {out, cache};
  }

  void backward() {
    const bool cached = call_[kCached].integer;
    call_.expect(call_[kCache], Scalar::kFloat32, {kCachedParts, cached ? tokens_ : 0, hidden_});
    call_.expect(call_[kGradOut], {tokens_, hidden_});
    const std::span grads =
        allocate_gradients(call_, call_.arguments.first(kLeaves), call_[kNeeds].items);
    // Nothing was cached in a module that was exported without gradients.
    Params params = describe(nullptr, cached ? call_.dense(call_[kCache]) : forward(true).second);
    const Tensor h = call_.on_gpu() ? each_token() : nullptr, grad_u = h ? each_token() : nullptr;
    const Tensor grad_keys = grads[kKeys], grad_values = grads[kValues];
    params.add({{"grad_out", call_.dense_as(call_[kGradOut], kernel_dtype(call_))},
                {"grad_x", grads[kX].tensor},
                {"grad_keys", grad_keys},
                {"grad_values", grad_values},
                {"grad_h0", grads[kH0].tensor},
                {"grad_c0", grads[kC0].tensor},
                {"grad_weights", call_.dense_list(grads.subspan(kWeightIh, kCellWeights))},
                {"grad_combine", grads[kWeightCombine].tensor},
                {"h", h},
                {"grad_u", grad_u}});
    if (!run_pass(call_, "attention_decoder_backward", params, true, true)) {
      for (const Argument& grad : grads) call_.zero(grad);
    } else if (call_.on_gpu() && (grad_keys || grad_values)) {
      // With every h known, the attention of all steps is that of many queries.
      const Attention attention{h,
                                given_[kKeys],
                                given_[kValues],
                                rows_.offsets,
                                given_[kSourceOffsets],
                                nullptr,
                                nullptr,
                                1};
      Params steps = attention.params(call_, nullptr);
      steps.add({{"grad_context", grad_u},
                 {"grad_weights", Tensor()},
                 {"grad_query", Tensor()},
                 {"grad_key", grad_keys},
                 {"grad_value", grad_values},
                 {"key_is_value", false}});
      call_.launch_triton("masked_attention_backward", steps);
    }
    give_gradients(call_, grads);
  }

 private:
  Tensor each_token() { return call_.empty(kernel_dtype(call_), {tokens_, hidden_}); }

  Params describe(Tensor out, Tensor cache) {
    Params params{
        {"reverse", false},
        {"cached_tokens", cache ? tokens_ : 0},
        {"weights", Param::list(kCellWeights, [&](size_t i) { return given_[kWeightIh + i]; })},
        {"keys", given_[kKeys]},
        {"values", given_[kValues]},
        {"source_offsets", given_[kSourceOffsets]},
        {"source_rows", given_[kKeys].size(0)},
        {"weight_combine", given_[kWeightCombine]},
        {"keep", given_[kKeep]},
        {"keep_scale", call_[kKeepScale].real}};
    rows_.describe(params);
    LayerSizes{CellKind::kLstm, 1, given_[kWeightIh].size(1), hidden_}.describe(params);
    LayerTensors{.x = given_[kX], .h0 = given_[kH0], .c0 = given_[kC0], .out = out, .cache = cache}
        .describe(params);
    return params;
  }

  Call& call_;
  int64_t tokens_, hidden_;
  Rows rows_;
  Tensor given_[kKeep + 1];  // As the kernels read them.
};

FASTRNN_OP(attention_decoder) {
  if (!call.start(call[kX], Gpu::kCudaWithCublas)) return;
  const auto [out, cache] = Decoder(call).forward(call[kCached].integer);
  call.give({call.dense_as(out, call.dtype()), cache});
}

FASTRNN_OP(attention_decoder_backward) {
  if (call.start(call[kX], Gpu::kCudaWithCublas)) Decoder(call).backward();
}

}  // namespace
}  // namespace fastrnn::boundary
