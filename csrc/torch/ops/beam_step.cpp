// fastrnn/ops/beam_step.py has the schema, and `Step` in its reference the arguments' meaning.
#include "common/beam_step.h"

#include <algorithm>
#include <cmath>

#include "common/kmax.h"
#include "torch/call.h"

namespace fastrnn::boundary {
namespace {

// As in fastrnn/_limits.py.
constexpr int64_t kLongestHypothesis = 16384;
constexpr double kLargestPenalty = 8;

FASTRNN_OP(beam_step) {
  Tensor logits = call[0];
  const Tensor scores = call[1], finished = call[2], offsets = call[3], endings = call[4];
  const Tensor banned = call[5], limits = call[11];
  const int64_t length = call[7].integer, max_length = call[8].integer;
  const double penalty = call[9].real;
  if (!call.start(logits, Gpu::kCuda)) return;

  require(logits.dim() == 2);
  call.expect(scores, Scalar::kFloat32, {kAny, kAny});
  const int64_t words = logits.size(1), batch = scores.size(0), width = scores.size(1);
  call.expect(finished, Scalar::kFloat32, {batch, kAny});
  call.expect(endings, Scalar::kInt64, finished.sizes());
  call.expect_offsets(offsets, batch);
  const bool bans_by_slot = banned && banned.dim() > 1;
  call.expect(banned, Scalar::kBool, bans_by_slot ? scores.sizes() : Sizes{}, {words});
  call.expect(limits, Scalar::kInt64, {batch});

  const int64_t n_best = finished.size(1), end_count = 1 + call[10].items.size();
  const auto end = [&](size_t i) { return (i ? call[10].items[i - 1] : call[6]).integer; };
  for (const int64_t count : {width, n_best}) require(1 <= count && count <= kLargestK);
  for (int64_t i = 0; i < end_count; ++i) require(0 <= end(i) && end(i) < words);
  require(0 <= length && length < max_length && max_length <= kLongestHypothesis);
  require(std::abs(penalty) <= kLargestPenalty && end_count <= kMostEnds);
  require(words <= INT32_MAX && batch * width <= INT32_MAX);
  require(uint64_t(call[12].integer) <= uint64_t(Stopping::kNever));
  const Stopping stopping = Stopping(call[12].integer);
  const bool like_generate = stopping != Stopping{};
  const int64_t candidates = width * (like_generate ? 1 + end_count : 1);
  require(!like_generate || (n_best == width && candidates <= kLargestK));
  if (batch == 0) call.check_on_host(offsets, logits.size(0));

  const bool hopes_for_limit = penalty > 0 && (!like_generate || stopping == Stopping::kNever);
  const int64_t hoped = hopes_for_limit ? max_length : length + (like_generate ? 1 : 2);
  const int64_t offered = std::min(width + (like_generate ? end_count : 0), words);
  const Tensor new_scores = call.empty(Scalar::kFloat32, scores.sizes());
  const Tensor new_finished = call.empty(Scalar::kFloat32, finished.sizes());
  const Tensor tokens = call.empty(Scalar::kInt64, scores.sizes());
  const Tensor parents = call.empty(Scalar::kInt64, scores.sizes());
  const Tensor new_endings = call.empty(Scalar::kInt64, finished.sizes());
  if (logits.stride(1) != 1) logits = call.dense(logits);
  call.launch("beam_step_forward",
              {{"logits", logits},
               {"offsets", call.dense(offsets)},
               {"banned", call.dense(banned)},
               {"banned_stride", bans_by_slot ? words : 0},
               {"limits", call.dense(limits)},
               {"scores", call.dense(scores)},
               {"finished", call.dense(finished)},
               {"endings", call.dense(endings)},
               {"new_scores", new_scores},
               {"new_finished", new_finished},
               {"tokens", tokens},
               {"parents", parents},
               {"new_endings", new_endings},
               {"rows", logits.size(0)},
               {"stride", logits.stride(0)},
               {"words", words},
               {"batch", batch},
               {"width", width},
               {"n_best", n_best},
               {"candidates", candidates},
               {"ends", Param::list(end_count, end)},
               {"stopping", stopping},
               {"length", length},
               {"max_length", max_length},
               {"penalty", penalty},
               {"divisor", std::pow(length + 1, penalty)},
               {"hoped_divisor", std::pow(hoped, penalty)},
               {"hopes_for_limit", hopes_for_limit},
               {"offered", offered},
               {"offers",
                call.on_gpu() ? call.empty(Scalar::kInt64, {logits.size(0), offered}) : nullptr}});
  call.give({new_scores, new_finished, tokens, parents, new_endings});
}

}  // namespace
}  // namespace fastrnn::boundary
