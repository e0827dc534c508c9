// fastrnn/ops/cross_entropy_over_beam.py has the schemas.
#include "torch/call.h"
#include "torch/ops/reduction.h"

namespace fastrnn::boundary {
namespace {

struct Search {
  Arguments scores, offsets, groups, candidates, gold;  // One for each step.
  Reduction reduction;
  int64_t examples = kAny, tokens = 0;

  explicit Search(Call& call)
      : scores(call[0].items),
        offsets(call[1].items),
        groups(call[2].items),
        candidates(call[3].items),
        gold(call[4].items),
        reduction(call[5]) {
    for (const Arguments list : {offsets, groups, candidates, gold}) {
      require(list.size() == scores.size());
    }
    for (size_t step = 0; step < scores.size(); ++step) {
      const int64_t rows = call.expect_offsets(offsets[step]);
      if (step == 0) examples = rows;
      call.expect(scores[step], {kAny});
      call.expect(candidates[step], Scalar::kInt64, {rows, kAny});
      call.expect(gold[step], Scalar::kInt64, {examples});
      if (!groups[step].none) call.expect_offsets(groups[step], examples);
      tokens += scores[step].tensor.numel();
      if (examples > 0) continue;
      // Without examples, no GPU kernel will read the offsets.
      require_in_bounds(rows == 0);
      call.check_on_host(offsets[step], scores[step].tensor.numel());
      if (!groups[step].none) call.check_on_host(groups[step], rows);
    }
  }

  Params params(Call& call) const {
    const auto sizes = [](Arguments list, int axis) {
      return Param::list(list.size(), [&](size_t i) { return list[i].tensor.size(axis); });
    };
    return {{"scores", call.dense_list(scores)},
            {"offsets", call.dense_list(offsets)},
            {"groups", call.dense_list(groups)},
            {"candidates", call.dense_list(candidates)},
            {"gold", call.dense_list(gold)},
            {"tokens", sizes(scores, 0)},
            {"rows", sizes(candidates, 0)},
            {"widths", sizes(candidates, 1)},
            {"examples", examples},
            {"reduced", reduction.reduces},
            {"divisor", reduction.mean ? examples : 1}};
  }
};

bool start(Call& call) {
  require(!call[0].items.empty());
  return call.start(call[0].items[0], Gpu::kTriton);
}

FASTRNN_OP(cross_entropy_over_beam) {
  if (!start(call)) return;
  const Search search(call);
  const Tensor loss = call.empty(search.reduction.shape(search.examples));
  Params params = search.params(call);
  params.add({{"loss", loss}});
  call.launch("cross_entropy_over_beam_forward", params);
  call.give({loss});
}

FASTRNN_OP(cross_entropy_over_beam_backward) {
  if (!start(call)) return;
  const Search search(call);
  call.expect(call[6], search.reduction.shape(search.examples));
  const Tensor grad = call.empty(Scalar::kFloat32, {search.tokens});
  Params params = search.params(call);
  params.add({{"grad_loss", call.dense(call[6])}, {"grad", grad}});
  call.launch("cross_entropy_over_beam_backward", params);
  call.give({call.dense_as(grad, call.dtype())});
}

}  // namespace
}  // namespace fastrnn::boundary
