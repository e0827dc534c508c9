// What the CPU and CUDA kernels of beam_step share: their arguments, the order of candidates and
// the bookkeeping.
#pragma once

#include <cmath>

#include "common/kmax.h"

namespace fastrnn {

struct Extension {
  float total;  // The summed log-probability; -inf for no extension.
  int32_t token;
};

struct Choice : Extension {
  uint32_t parent;
};

constexpr int kMostEnds = 64;  // MOST_ENDS in Python.

// In the order of STOPPING_RULES in Python. All but the first are those of transformers' generate.
enum class Stopping { kExact, kWhenFull, kHeuristic, kNever };

struct BeamParams {
  const void* logits;      // [rows, words], with rows `stride` apart.
  const int64_t* offsets;  // [batch + 1]
  const bool* banned;      // [words] for each slot, `banned_stride` apart, or null.
  const int64_t* limits;   // [batch], or null for `max_length`.
  const float* scores;     // [batch, width]
  const float* finished;   // [batch, n_best]
  const int64_t* endings;  // [batch, n_best]
  float *new_scores, *new_finished;
  int64_t *tokens, *parents, *new_endings;
  int64_t rows, stride, banned_stride, words, batch, width, n_best, length, max_length;
  int candidates;  // The best extensions of a search that `settle` needs.
  Stopping stopping;
  // The penalty's divisor if a hypothesis ends now, and at the length that a live one may hope for.
  float penalty, divisor, hoped_divisor;
  bool hopes_for_limit;
  int end_count = 0;
  int32_t ends[kMostEnds];

  explicit BeamParams(const Args& args)
      : logits(args["logits"]),
        offsets(args["offsets"]),
        banned(args["banned"]),
        limits(args["limits"]),
        scores(args["scores"]),
        finished(args["finished"]),
        endings(args["endings"]),
        new_scores(args["new_scores"]),
        new_finished(args["new_finished"]),
        tokens(args["tokens"]),
        parents(args["parents"]),
        new_endings(args["new_endings"]),
        rows(args["rows"]),
        stride(args["stride"]),
        banned_stride(args["banned_stride"]),
        words(args["words"]),
        batch(args["batch"]),
        width(args["width"]),
        n_best(args["n_best"]),
        length(args["length"]),
        max_length(args["max_length"]),
        candidates(args["candidates"]),
        stopping(args["stopping"]),
        penalty(args["penalty"]),
        divisor(args["divisor"]),
        hoped_divisor(args["hoped_divisor"]),
        hopes_for_limit(args["hopes_for_limit"]) {
    require_in_bounds(args["ends"].items.size() <= kMostEnds);
    for (const Value& end : args["ends"].items) ends[end_count++] = end;
  }

  FASTRNN_INLINE bool is_end(int32_t token) const {
    for (int i = 0; i < end_count; ++i) {
      if (ends[i] == token) return true;
    }
    return false;
  }

  // Of a slot, counted over all searches.
  FASTRNN_INLINE const bool* banned_for(int64_t slot) const {
    return banned + slot * banned_stride;
  }
};

// Turns the logits of one hypothesis into the totals and the keys of its extensions.
struct Normaliser {
  float score, peak, log_sum;  // The sum is of exp(logit - peak).

  // Then every total is NaN: the tokens tie, and no end token is among them.
  FASTRNN_INLINE bool broken() const { return score + log_sum != score + log_sum; }

  // Zero for a token that cannot be chosen.
  FASTRNN_INLINE Key key(const BeamParams& p, const bool* banned, float logit,
                         uint32_t token) const {
    if (logit == -INFINITY || (banned && banned[token])) return 0;
    if (broken() && p.is_end(token)) return 0;
    return make_key(broken() ? 0.0f : logit, token);
  }

  // Of a float or a vector of them. It never falls as the logit rises.
  template <class V>
  FASTRNN_INLINE V total(V logit) const {
    return score + ((logit - peak) - log_sum);
  }
};

// NaN ranks below every number, and -inf is no extension at all.
FASTRNN_INLINE Key total_key(float total, uint32_t position) {
  return total == -INFINITY ? 0 : make_key(total == total ? total : -INFINITY, position);
}

// Merges into a search's finished list those of its `count` best extensions that end, or with `all`
// every one. Returns the list's last score.
template <class ChoiceOf>
FASTRNN_INLINE float finish(const BeamParams& p, int64_t search, int count, bool all,
                            ChoiceOf choice) {
  float worst = -INFINITY;
  int64_t old = search * p.n_best;
  for (int64_t place = old, i = 0; place < (search + 1) * p.n_best; ++place) {
    while (i < count && !all && !p.is_end(choice(i).token)) ++i;
    const float fresh = i < count ? choice(i).total / p.divisor : -INFINITY;
    const bool enters = total_key(fresh, 0) > total_key(p.finished[old], 0);
    p.new_finished[place] = worst = enters ? fresh : p.finished[old];
    if (enters) {
      const Choice last = choice(i++);
      const int64_t code = last.token == p.ends[0] ? 0 : int64_t{last.token} + 1;
      p.new_endings[place] = code << 32 | (p.length * p.width + last.parent);
    } else {
      p.new_endings[place] = p.endings[old++];
    }
  }
  return worst;
}

// Writes a search's new state from its `count` best extensions. choice(0) is the best `Choice`.
template <class ChoiceOf>
FASTRNN_INLINE void settle(const BeamParams& p, int64_t search, int count, ChoiceOf choice) {
  const bool exact = p.stopping == Stopping::kExact;
  const int64_t limit = p.limits ? p.limits[search] : p.max_length;
  // Only the exact search with one limit for all leaves its last hypotheses live.
  const bool over = p.length + 1 == limit && (p.limits || !exact);
  bool truncated = over && (!exact || p.endings[search * p.n_best] < 0);
  for (int i = 0; truncated && exact && i < count; ++i) truncated = !p.is_end(choice(i).token);
  const float worst = finish(p, search, count < p.width ? count : p.width, truncated, choice);

  int64_t slot = search * p.width;
  const int64_t end = slot + p.width;
  const auto fill = [&](Extension extension, int64_t from) {
    p.new_scores[slot] = extension.total;
    p.tokens[slot] = extension.token;
    p.parents[slot++] = from;
  };
  const float divisor = p.limits && p.hopes_for_limit ? powf(limit, p.penalty) : p.hoped_divisor;
  bool goes_on = worst == -INFINITY;
  for (int i = 0; !over && i < count && slot < end; ++i) {
    if (p.is_end(choice(i).token)) continue;
    const bool can_win = p.stopping != Stopping::kWhenFull && choice(i).total / divisor > worst;
    if (!goes_on && !can_win) break;  // Nor can any after it.
    goes_on |= !exact;                // generate keeps all of a beam, or none.
    fill(choice(i), choice(i).parent);
  }
  while (slot < end) fill({-INFINITY, -1}, -1);
}

}  // namespace fastrnn
