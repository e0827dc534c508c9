// fastrnn/ops/vocab_cross_entropy.py has the schemas, and says what early gradients are.
#include <array>

#include "torch/call.h"
#include "torch/ops/reduction.h"

namespace fastrnn::boundary {
namespace {

constexpr int kLeaves = 3;  // hidden, weight and bias.
using Marks = std::array<bool, kLeaves>;
using Tensors = std::array<Tensor, kLeaves>;

struct Loss {
  Tensors leaves;
  Tensor target;
  Reduction reduction;
  double label_smoothing;
  int64_t ignore_index, tokens;
  Marks wanted;

  explicit Loss(Call& call)
      : leaves{call[0], call[1], call[2]},
        target(call[3]),
        reduction(call[4]),
        label_smoothing(call[5].real),
        ignore_index(call[6].integer) {
    const auto [hidden, weight, bias] = leaves;
    require(hidden.dim() == 2 && 0 <= label_smoothing && label_smoothing <= 1);
    tokens = hidden.size(0);
    call.expect(weight, {kAny, hidden.size(1)});
    call.expect(bias, {weight.size(0)});
    call.expect(target, Scalar::kInt64, {tokens});
    require(weight.size(0) > 0 && call[7].items.size() == kLeaves);
    for (int i = 0; i < kLeaves; ++i) wanted[i] = call[7].items[i].integer;
    require(bias || !wanted[2]);
    target = call.dense(target);
  }

  // Returns the loss, and fills in the marked `grads`, in float32.
  Tensor run(Call& call, Marks marks, Tensor upstream, Tensors& grads) const {
    const Tensor losses = call.empty(Scalar::kFloat32, {tokens});
    const Tensor total = reduction.reduces ? call.empty(Scalar::kFloat32, {}) : nullptr;
    for (int i = 0; i < kLeaves; ++i) {
      if (marks[i]) grads[i] = call.empty(Scalar::kFloat32, leaves[i].sizes());
    }
    call.launch("vocab_cross_entropy_forward", {{"hidden", call.dense(leaves[0])},
                                                {"weight", call.dense(leaves[1])},
                                                {"bias", call.dense(leaves[2])},
                                                {"target", target},
                                                {"upstream", upstream},
                                                {"tokens", tokens},
                                                {"words", leaves[1].size(0)},
                                                {"size", leaves[1].size(1)},
                                                {"ignore_index", ignore_index},
                                                {"label_smoothing", label_smoothing},
                                                {"mean", reduction.mean},
                                                {"losses", losses},
                                                {"total", total},
                                                {"grad_hidden", grads[0]},
                                                {"grad_weight", grads[1]},
                                                {"grad_bias", grads[2]}});
    return total ? total : losses;
  }

  // What to multiply each early gradient by; None where no factor will do. Only the host can see,
  // without synchronising, that all tokens have the same upstream gradient.
  Tensors factors(Call& call, Tensor grad) const {
    if (reduction.reduces) return {grad, grad, grad};
    if (call.on_gpu()) return {};
    const Tensor column = call.empty(Scalar::kFloat32, {tokens, 1});
    const Tensor shared = call.empty(Scalar::kFloat32, {});
    int64_t values = 0;
    for (int64_t token = 0; token < tokens; ++token) {
      const bool live = target.data<int64_t>()[token] != ignore_index;
      const float factor = live ? grad.data<float>()[token * grad.stride(0)] : 0;
      column.data<float>()[token] = factor;
      if (live && (!values || factor != *shared.data<float>())) {
        *shared.data<float>() = factor;
        ++values;
      }
    }
    return values == 1 ? Tensors{shared, shared, shared} : Tensors{column};
  }
};

FASTRNN_OP(vocab_cross_entropy) {
  if (!call.start(call[0], Gpu::kTritonWithCublas)) return;
  const Loss loss(call);
  Tensors grads;
  const Tensor result = loss.run(call, loss.wanted, nullptr, grads);
  for (Tensor& grad : grads) grad = grad ? grad : call.empty(Scalar::kFloat32, {0});
  call.give({result, grads[0], grads[1], grads[2]});
}

// `InPlace` lets it overwrite the early gradients, and return them.
template <bool InPlace>
void backward(Call& call) {
  if (!call.start(call[0], Gpu::kTritonWithCublas)) return;
  const Loss loss(call);
  const Tensor grad = call[8];
  const Arguments early = call[9].items;
  call.expect(grad, Scalar::kFloat32, loss.reduction.shape(loss.tokens));
  require(early.size() == kLeaves);
  for (int i = 0; i < kLeaves; ++i) {
    if (loss.leaves[i]) call.expect(early[i], Scalar::kFloat32, loss.leaves[i].sizes());
  }

  const Tensors factors = loss.factors(call, grad);
  Marks late;
  for (int i = 0; i < kLeaves; ++i) late[i] = loss.wanted[i] && (early[i].none || !factors[i]);
  Tensors grads;
  if (late != Marks{}) {
    const Tensor upstream = call.empty(Scalar::kFloat32, {loss.tokens});
    call.assign(upstream, grad);
    loss.run(call, late, upstream, grads);
  }
  for (int i = 0; i < kLeaves; ++i) {
    if (!loss.wanted[i] || late[i]) {
      grads[i] = call.or_empty(call.dense_as(grads[i], call.dtype()));
      continue;
    }
    const bool overwrites = InPlace && call.dtype() == Scalar::kFloat32;
    grads[i] = overwrites ? early[i].tensor : call.empty(loss.leaves[i].sizes());
    const bool one = !call.on_gpu() && factors[i].dim() == 0 && *factors[i].data<float>() == 1;
    if (!(overwrites && one)) call.multiply(early[i], factors[i], grads[i]);
  }
  call.give({grads[0], grads[1], grads[2]});
}

FASTRNN_OP_AS(vocab_cross_entropy_backward, backward<false>);
FASTRNN_OP_AS(vocab_cross_entropy_backward_in_place, backward<true>);

}  // namespace
}  // namespace fastrnn::boundary
