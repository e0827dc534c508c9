// fastrnn/ops/masked_attention.py has the schemas.
#include "torch/ops/masked_attention.h"

namespace fastrnn::boundary {

void Attention::check(Call& call) const {
  require(query.dim() == 2 || (query.dim() == 3 && !query_offsets));
  const int64_t rows = query_offsets ? call.expect_offsets(query_offsets) : query.size(0);
  if (key_offsets) {
    require(!lengths && !padding_mask);
    call.expect(key, {kAny, query.size(-1)});
    call.expect_offsets(key_offsets, rows);
  } else {
    call.expect(key, {rows, kAny, query.size(-1)});
    call.expect(lengths, Scalar::kInt64, {rows});
    call.expect(padding_mask, Scalar::kBool, key.leading());
  }
  call.expect(value, key.leading(), {kAny});
  if (rows == 0 && query_offsets) call.check_on_host(query_offsets, query.size(0));
  if (rows == 0 && key_offsets) call.check_on_host(key_offsets, key.size(0));
}

Params Attention::params(Call& call, Tensor weights) const {
  // The kernels take any strides, but for the features'.
  const auto fit = [&](Tensor x) {
    return x.stride(-1) == 1 || x.size(-1) <= 1 ? x : call.dense(x);
  };
  const Tensor q = fit(query), k = fit(key), tokens[] = {q, k, value ? fit(value) : k};
  const auto stride = [&](size_t i) { return tokens[i / 2].stride(i % 2 ? -2 : 0); };
  const int64_t query_slots = query_offsets ? 0 : q.dim() == 3 ? q.size(1) : 1;
  return {{"rows", query_offsets ? query_offsets.numel() - 1 : q.size(0)},
          {"query", q},
          {"key", k},
          {"value", tokens[2]},
          {"strides", Param::list(6, stride)},
          {"query_offsets", call.dense(query_offsets)},
          {"query_slots", query_slots},
          {"query_total", q.leading().product()},
          {"key_offsets", call.dense(key_offsets)},
          {"lengths", call.dense(lengths)},
          {"mask", call.dense(padding_mask)},
          {"key_slots", key_offsets ? 0 : k.size(1)},
          {"key_total", k.leading().product()},
          {"key_width", k.size(-1)},
          {"value_width", value_width()},
          {"weight_slots", !weights || weights.dim() == 1 ? -1 : weights.size(-1)},
          {"scale", scale}};
}

namespace {

Attention read(Call& call, int rows) {
  const Attention attention{call[0],        call[1],        call[2],        call[rows],
                            call[rows + 1], call[rows + 2], call[rows + 3], call[rows + 4].real};
  attention.check(call);
  return attention;
}

// Calls body(leading sizes, last size) with the shape of the weights.
template <class Body>
auto with_weights_shape(const Attention& a, std::optional<int64_t> max_length, Body body) {
  if (!a.key_offsets) return body(a.query.leading(), a.key.size(1));
  if (!a.query_offsets && a.query.dim() == 2) return body(Sizes{}, a.key.size(0));
  require(max_length.has_value());
  return body(a.query.leading(), *max_length);
}

template <bool WithWeights>
void forward(Call& call) {
  if (!call.start(call[0], Gpu::kTriton)) return;
  const Attention a = read(call, 3);
  const Tensor context = call.empty(a.query.leading(), {a.value_width()});
  const auto allocate = [&](Sizes leading, int64_t last) { return call.empty(leading, {last}); };
  const Tensor weights =
      WithWeights ? with_weights_shape(a, call[8].optional(), allocate) : nullptr;
  Params params = a.params(call, weights);
  params.add({{"context", context}, {"weights", weights}});
  call.launch("masked_attention_forward", params);
  WithWeights ? call.give({context, weights}) : call.give({context});
}

FASTRNN_OP_AS(masked_attention, forward<false>);
FASTRNN_OP_AS(masked_attention_with_weights, forward<true>);

FASTRNN_OP(masked_attention_backward) {
  if (!call.start(call[0], Gpu::kTriton)) return;
  const Attention a = read(call, 6);
  const Tensor grad_context = call[3], grad_weights = call[4];
  const Arguments needs = call[5].items;
  require(needs.size() == 3);
  call.expect(grad_context, a.query.leading(), {a.value_width()});
  if (grad_weights) {
    with_weights_shape(
        a, kAny, [&](Sizes leading, int64_t last) { call.expect(grad_weights, leading, {last}); });
  }
  Tensor grads[3];
  for (int i = 0; i < 3; ++i) {
    if (needs[i].integer && call[i].tensor) grads[i] = call.empty(call[i].tensor.sizes());
  }
  Params params = a.params(call, grad_weights);
  params.add({{"grad_context", call.dense(grad_context)},
              {"grad_weights", call.dense(grad_weights)},
              {"grad_query", grads[0]},
              {"grad_key", grads[1]},
              {"grad_value", grads[2]},
              {"key_is_value", !a.value}});
  call.launch("masked_attention_backward", params);
  call.give({call.or_empty(grads[0]), call.or_empty(grads[1]), call.or_empty(grads[2])});
}

}  // namespace
}  // namespace fastrnn::boundary
