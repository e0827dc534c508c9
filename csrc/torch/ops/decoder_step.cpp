// fastrnn/ops/decoder_step.py has the signature. The kernel is for the CPU, in float32.
#include "torch/ops/packed.h"

namespace fastrnn::boundary {
namespace {

enum Slot {
  kState,
  kOffsets,
  kParents,
  kTokens,
  kKeys,
  kValues,
  kSourceOffsets,
  kEmbedding,
  kWeightIh,
  kWeightHh,
  kBiasIh,
  kBiasHh,
  kWeightCombine,
  kWeightVocab,
  kLogits,
  kPacked,
};

FASTRNN_OP(decoder_step) {
  const Tensor state = call[kState], embedding = call[kEmbedding], keys = call[kKeys];
  if (!call.start(state, Gpu::kTriton) || call.on_gpu() || call.dtype() != Scalar::kFloat32) return;
  call.expect(state, {kAny, 3, kAny});
  call.expect(embedding, {kAny, kAny});
  const int64_t hidden = state.size(2), words = embedding.size(0), embed = embedding.size(1);
  const int64_t batch = call.expect_offsets(call[kOffsets]);
  call.expect_offsets(call[kSourceOffsets], batch);
  call.expect(call[kTokens], Scalar::kInt64, {batch, kAny});
  const Tensor tokens = call.dense(call[kTokens]), logits = call[kLogits];
  call.expect(call[kParents], Scalar::kInt64, tokens.sizes());
  call.expect(keys, {kAny, hidden});
  call.expect(call[kValues], keys.sizes());
  call.expect(call[kWeightIh], {4 * hidden, embed + hidden});
  call.expect(call[kWeightHh], {4 * hidden, hidden});
  for (const Slot slot : {kBiasIh, kBiasHh}) call.expect(call[slot], {4 * hidden});
  call.expect(call[kWeightCombine], {hidden, hidden});
  call.expect(call[kWeightVocab], {words, hidden});
  call.expect(logits, {kAny, words});
  const Arguments packed = call[kPacked].items;
  for (const Slot slot : {kWeightIh, kWeightHh, kWeightVocab}) {
    require(packed.size() == (call[slot].none ? 4 : 0));
  }
  const Param formats = Param::list(packed.size(), [&](size_t i) {
    return i == 3 ? expect_packed(call, packed[i], 1, words, hidden)
                  : expect_packed(call, packed[i], 4, hidden, i == 0 ? embed : hidden);
  });

  const int64_t width = tokens.size(1);
  int64_t rows = 0;
  for (const int64_t* row = tokens.data<int64_t>(); row != tokens.data<int64_t>() + tokens.numel();
       row += width) {
    for (int64_t slot = 0; slot < width && row[slot] >= 0; ++slot) ++rows;
  }
  require(logits->contiguous && rows <= logits.size(0));
  const Tensor next = call.empty({rows, 3, hidden}),
               offsets = call.empty(Scalar::kInt64, {batch + 1});
  const auto dense = [&](Slot slot) { return call.dense(call[slot]); };
  call.launch("decoder_step_forward", {{"batch", batch},
                                       {"width", width},
                                       {"earlier_rows", state.size(0)},
                                       {"words", words},
                                       {"embed", embed},
                                       {"hidden", hidden},
                                       {"parents", dense(kParents)},
                                       {"tokens", tokens},
                                       {"earlier_offsets", dense(kOffsets)},
                                       {"offsets", offsets},
                                       {"source_offsets", dense(kSourceOffsets)},
                                       {"source_rows", keys.size(0)},
                                       {"keys", dense(kKeys)},
                                       {"values", dense(kValues)},
                                       {"embedding", dense(kEmbedding)},
                                       {"weight_ih", dense(kWeightIh)},
                                       {"weight_hh", dense(kWeightHh)},
                                       {"bias_ih", dense(kBiasIh)},
                                       {"bias_hh", dense(kBiasHh)},
                                       {"weight_combine", dense(kWeightCombine)},
                                       {"weight_vocab", dense(kWeightVocab)},
                                       {"packed", call.dense_list(packed)},
                                       {"formats", formats},
                                       {"earlier", dense(kState)},
                                       {"state", next},
                                       {"logits", logits}});
  call.give({next, offsets});
}

}  // namespace
}  // namespace fastrnn::boundary
