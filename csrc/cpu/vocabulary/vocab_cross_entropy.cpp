// The cross-entropy of logits = hidden @ weight^T + bias, and its gradients, in one pass.
//
// Tokens that are not ignored are taken a chunk at a time. A team of workers shares a chunk, and
// each member owns a run of words: their logits, and their rows of the weight's gradient. A small
// vocabulary gives small teams, and then several teams, each with its own chunks.
//
// Logits lie as [word][token]. So the weight is read in place, only the chunk is transposed,
// and a softmax never leaves its vector lane.
#include <cfloat>
#include <cmath>
#include <vector>

#include "common/args.h"
#include "cpu/gemm/streamed_matmul.h"
#include "cpu/gemm/thin_matmuls.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/threads.h"
#include "cpu/simd/math.h"

namespace fastrnn {
namespace {

struct Params {
  const Args& args;
  int64_t tokens = args["tokens"], words = args["words"], size = args["size"];
  const void* hidden = args["hidden"];       // [tokens, size]
  const void* weight = args["weight"];       // [words, size]
  const void* bias = args["bias"];           // [words], or null.
  const int64_t* target = args["target"];    // [tokens]
  const float* upstream = args["upstream"];  // [tokens], or null for ones.
  int64_t ignore_index = args["ignore_index"];
  float smoothing = args["label_smoothing"];
  bool bfloat16_dot = uses_bfloat16_dot(args["dtype"]);
  bool mean = args["mean"];
  float* losses = args["losses"];            // [tokens]
  float* total = args["total"];              // [], or null.
  float* grad_hidden = args["grad_hidden"];  // [tokens, size], or null.
  float* grad_weight = args["grad_weight"];  // [words, size], or null.
  float* grad_bias = args["grad_bias"];      // [words], or null.

  bool differentiates() const { return grad_hidden || grad_weight || grad_bias; }
};

constexpr int64_t kMostChunk = 256, kLeastChunk = 64, kChunkStep = 2 * kLanes;
constexpr int64_t kBlock = 120;             // Words whose logits are handled while they are in L2.
constexpr int64_t kLeastWords = 256;        // For a member to be worth its own copy of the chunk.
constexpr int64_t kParallelCost = 1 << 19;  // Multiply-adds that are worth a second thread.

struct Plan {
  int members, teams;
  int64_t live, rounds;
  int64_t stride;  // Between two words' logits: an odd number of cache lines, to use all of L1.

  Plan(const Params& p, int64_t live, int threads) : live(live) {
    if (double(live) * p.words * (p.size + 16) < kParallelCost) threads = 1;
    teams = std::max<int64_t>(ceil_div(threads, std::max<int64_t>(p.words / kLeastWords, 1)), 1);
    members = threads / teams;
    const int64_t most = std::clamp(p.size, kLeastChunk, kMostChunk) / kChunkStep * kChunkStep;
    rounds = std::max<int64_t>(ceil_div(live, teams * most), 1);
    stride = round_up(ceil_div(steps(), rounds * teams) * kChunkStep, 16) | 16;
  }

  int64_t steps() const { return ceil_div(live, kChunkStep); }
  Range chunk(int64_t round, int team) const {
    const Range part = partition(steps(), round * teams + team, rounds * teams);
    return {std::min(part.begin * kChunkStep, live), std::min(part.end * kChunkStep, live)};
  }
};

void add_to(float* to, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += from[i];
}

template <class T>
class Worker {
 public:
  Worker(const Params& p, const Plan& plan, int index, Arena& arena)
      : p_(p),
        plan_(plan),
        team_(index / plan.members),
        member_(index % plan.members),
        words_(partition(p.words, member_, plan.members)),
        stride_(plan.stride) {
    const int64_t kept_blocks = p.differentiates() ? ceil_div(words_.size(), kBlock) : 1;
    exps_ = arena.take<float>(std::min(kept_blocks * kBlock, words_.size()) * stride_);
    block_peaks_ = arena.take<float>(kept_blocks * stride_);
    for (float** array : {&peak_, &mass_, &logit_sum_, &gold_, &top_, &share_, &scale_}) {
      *array = arena.take<float>(stride_);
    }
    packed_ = arena.take<float>(stride_ * round_up(p.size, kLanes));
    block_ = arena.take<float>(packed_floats(kBlock, p.size));
    grad_hidden_ = arena.take<float>(p.grad_hidden ? stride_ * p.size : 0);
    // The first team sums into the results.
    const auto own = [&](float* result, int64_t width) -> float* {
      if (!result) return nullptr;
      return team_ ? arena.take<float>(words_.size() * width) : result + words_.begin * width;
    };
    grad_weight_ = own(p.grad_weight, p.size);
    grad_bias_ = own(p.grad_bias, 1);
  }

  // Takes the next chunk, and finds what this member's words add to each token's softmax.
  void score(const int64_t* live, int64_t round) {
    const Range chunk = plan_.chunk(round, team_);
    rows_ = live + chunk.begin;
    count_ = chunk.size();
    std::fill_n(peak_, stride_, -FLT_MAX);  // Finite, since a whole block may be -inf.
    for (float* sums : {mass_, logit_sum_, gold_}) std::fill_n(sums, stride_, 0.0f);
    const int64_t lanes = round_up(count_, kLanes);
    const auto column = [&](int64_t t) { return t < count_ ? hidden(t) : nullptr; };
    const Panels hiddens(p_.bfloat16_dot, ByColumns{column}, p_.size, is_thin() ? 0 : lanes,
                         packed_);
    for_each_block([&](Range block, float* logits, float* block_peaks) {
      if (is_thin()) {
        score_by_dots(block, logits);
      } else {
        hiddens.multiply(block.size(), ByRows{rows_of(weight(block.begin), p_.size)},
                         rows_of(logits, stride_), no_addend, weight_rows(after(block)));
      }
      for (int64_t v = 0; p_.bias && v < block.size(); ++v) {
        const float bias = widen(static_cast<const T*>(p_.bias)[block.begin + v]);
        for (int64_t t = 0; t < lanes; ++t) logits[v * stride_ + t] += bias;
      }
      for_each_target(block, [&](int64_t v, int64_t t) { gold_[t] = logits[v * stride_ + t]; });
      for (int64_t t = 0; t < lanes; t += kLanes) exponentiate(logits + t, block.size(), t);
      std::copy_n(peak_, lanes, block_peaks);
    });
  }

  // Joins the team's softmaxes. The first member writes the losses.
  void normalise() {
    const Worker* team = this - member_;
    for (int64_t t = 0; t < count_; t += kLanes) {
      Vec top = load(peak_ + t), mass{}, logit_sum{}, gold{};
      for (int m = 0; m < plan_.members; ++m) top = max(top, load(team[m].peak_ + t));
      for (int m = 0; m < plan_.members; ++m) {
        mass += load(team[m].mass_ + t) * exp(load(team[m].peak_ + t) - top);
        logit_sum += load(team[m].logit_sum_ + t);
        gold += load(team[m].gold_ + t);
      }
      Vec scale{}, gap = top - gold;
      if (p_.smoothing > 0) {
        gap = (1 - p_.smoothing) * gap + p_.smoothing * (top - logit_sum / float(p_.words));
      }
      for (int i = 0; i < std::min<int64_t>(kLanes, count_ - t); ++i) {
        const int64_t row = rows_[t + i];
        if (member_ == 0) p_.losses[row] = gap[i] + std::log(mass[i]);
        scale[i] = (p_.upstream ? p_.upstream[row] : 1.0f) / (p_.mean ? plan_.live : 1);
      }
      store(top_ + t, top);
      store(scale_ + t, scale);
      store(share_ + t, scale / mass);
    }
  }

  // Adds the chunk to this member's rows of the gradients, and finds its part of the tokens'.
  void differentiate(bool first_round) {
    const int64_t size = p_.size;
    const Panels hiddens(p_.bfloat16_dot, ByRows{[&](int64_t t) { return hidden(t); }}, count_,
                         grad_weight_ ? size : 0, packed_);
    if (grad_bias_ && first_round) std::fill_n(grad_bias_, words_.size(), 0.0f);
    for_each_block([&](Range block, float* grads, const float* block_peaks) {
      const int64_t first = block.begin - words_.begin;
      to_gradients(block, grads, block_peaks);
      for (int64_t v = 0; grad_bias_ && v < block.size(); ++v) {
        Vec lanes{};
        for (int64_t t = 0; t < count_; t += kLanes)
          lanes += load(grads + v * stride_ + t, count_ - t);
        grad_bias_[first + v] += sum(lanes);
      }
      if (grad_weight_) {
        const auto out = rows_of(grad_weight_ + first * size, size);
        hiddens.multiply(
            block.size(), ByRows{rows_of(grads, stride_)}, out,
            [&](int64_t v) { return first_round ? nullptr : out(v); },
            weight_rows(p_.grad_hidden ? block : Range{}));
      }
      if (p_.grad_hidden && !add_thin_gradient(block, grads, first > 0)) {
        const auto out = rows_of(grad_hidden_, size);
        const Panels weights(p_.bfloat16_dot, ByRows{rows_of(weight(block.begin), size)},
                             block.size(), size, block_);
        const Upcoming next{grads + block.size() * stride_, after(block).size() * stride_ * 4};
        if constexpr (kHasBFloat16Dot) {
          if (p_.bfloat16_dot)
            pair_rows(rows_of(grads, stride_), block.size(), count_, {grads, stride_});
        }
        weights.multiply(
            count_, Strided{rows_of(grads, 1), stride_}, out,
            [&](int64_t t) { return first ? out(t) : nullptr; }, next);
      }
    });
  }

  // Sums the members' parts of the gradient, for a part of the chunk.
  void join_tokens() const {
    const Worker* team = this - member_;
    const Range mine = partition(count_, member_, plan_.members);
    for (int64_t t = mine.begin; t < mine.end; ++t) {
      float* row = p_.grad_hidden + rows_[t] * p_.size;
      std::copy_n(team[0].grad_hidden_ + t * p_.size, p_.size, row);
      for (int m = 1; m < plan_.members; ++m)
        add_to(row, team[m].grad_hidden_ + t * p_.size, p_.size);
    }
  }

  // Sums the teams' parts of the gradients, for a part of this member's words.
  void join_words() const {
    const Worker* first = this - team_ * plan_.members;
    const Range mine = partition(words_.size(), team_, plan_.teams);
    for (int team = 1; team < plan_.teams; ++team) {
      const Worker& other = first[team * plan_.members];
      const auto join = [&](float* to, const float* from, int64_t width) {
        if (to) add_to(to + mine.begin * width, from + mine.begin * width, mine.size() * width);
      };
      join(first->grad_weight_, other.grad_weight_, p_.size);
      join(first->grad_bias_, other.grad_bias_, 1);
    }
  }

 private:
  const T* hidden(int64_t t) const { return static_cast<const T*>(p_.hidden) + rows_[t] * p_.size; }
  const T* weight(int64_t word) const { return static_cast<const T*>(p_.weight) + word * p_.size; }

  // So few tokens would leave most lanes empty, and not pay for packing the weights.
  bool is_thin() const { return count_ <= kFewRows && p_.size > 0; }

  void score_by_dots(Range block, float* logits) const {
    float by_token[kFewRows][kBlock];
    if (count_ == 0) return;
    multiply_by_dots(count_, block.size(), p_.size, ByRows{[&](int64_t t) { return hidden(t); }},
                     ByColumns{rows_of(weight(block.begin), p_.size)}, rows_of(by_token[0], kBlock),
                     no_addend);
    for (int64_t v = 0; v < block.size(); ++v) {
      store(logits + v * stride_, Vec{});
      for (int64_t t = 0; t < count_; ++t) logits[v * stride_ + t] = by_token[t][v];
    }
  }

  // The block's part of the tokens' gradients, from float32 weights in place. False otherwise.
  bool add_thin_gradient(Range block, const float* grads, bool add) const {
    if constexpr (std::is_same_v<T, float>) {
      if (!is_thin() || count_ == 0) return false;
      float by_token[kFewRows][kBlock];
      for (int64_t v = 0; v < block.size(); ++v) {
        for (int64_t t = 0; t < count_; ++t) by_token[t][v] = grads[v * stride_ + t];
      }
      multiply_in_place(count_, p_.size, block.size(), {by_token[0], kBlock},
                        {weight(block.begin), p_.size}, {grad_hidden_, p_.size},
                        {add ? grad_hidden_ : nullptr, p_.size});
      return true;
    }
    return false;
  }

  Range after(Range block) const { return {block.end, std::min(block.end + kBlock, words_.end)}; }
  Upcoming weight_rows(Range block) const {
    return {weight(block.begin), block.size() * p_.size * int64_t{sizeof(T)}};
  }

  // Calls body(words, their logits, their peaks). Without gradients, all blocks share one place.
  template <class Body>
  void for_each_block(Body body) const {
    for (int64_t b = 0, word = words_.begin; word < words_.end; word += kBlock) {
      body(Range{word, std::min(word + kBlock, words_.end)}, exps_ + b * kBlock * stride_,
           block_peaks_ + b * stride_);
      b += p_.differentiates();
    }
  }

  // Calls body(word within the block, token) for the tokens whose target is in `block`.
  template <class Body>
  void for_each_target(Range block, Body body) const {
    for (int64_t t = 0; t < count_; ++t) {
      const int64_t v = p_.target[rows_[t]] - block.begin;
      if (uint64_t(v) < uint64_t(block.size())) body(v, t);
    }
  }

  // Replaces the logits of a vector of tokens with e^(logit - the highest logit so far).
  void exponentiate(float* logits, int64_t words, int64_t t) const {
    const int64_t stride = stride_;
    const Vec before = load(peak_ + t);
    Vec peak = before, mass{}, logit_sum{};
    for (int64_t v = 0; v < words; ++v) peak = max(load(logits + v * stride), peak);
    for (int64_t v = 0; v < words; ++v) {
      const Vec x = load(logits + v * stride), e = exp(x - peak);
      store(logits + v * stride, e);
      mass += e;
      logit_sum += x;
    }
    store(peak_ + t, peak);
    store(mass_ + t, load(mass_ + t) * exp(before - peak) + mass);
    store(logit_sum_ + t, load(logit_sum_ + t) + logit_sum);
  }

  // Replaces those exponentials with the logits' gradients: scale * (softmax - smoothed target).
  void to_gradients(Range block, float* exps, const float* block_peaks) const {
    const int64_t stride = stride_, count = count_;
    alignas(64) float factors[kMostChunk], floors[kMostChunk];
    for (int64_t t = 0; t < count; t += kLanes) {
      store(factors + t, load(share_ + t) * exp(load(block_peaks + t) - load(top_ + t)));
      store(floors + t, load(scale_ + t) * (p_.smoothing / p_.words));
    }
    for (float* row = exps; row < exps + block.size() * stride; row += stride) {
      for (int64_t t = 0; t < count; t += kLanes) {
        store(row + t, load(row + t) * load(factors + t) - load(floors + t));
      }
    }
    for_each_target(block, [&](int64_t v, int64_t t) {
      exps[v * stride + t] -= scale_[t] * (1 - p_.smoothing);
    });
  }

  const Params& p_;
  const Plan& plan_;
  const int team_, member_;
  const Range words_;
  const int64_t stride_;
  const int64_t* rows_ = nullptr;  // Of the chunk's tokens.
  int64_t count_ = 0;

  float* exps_;         // [words, stride]
  float* block_peaks_;  // [blocks, stride]: what was subtracted from each block's logits.
  float *peak_, *mass_, *logit_sum_, *gold_;  // [stride], over this member's words.
  float *top_, *share_, *scale_;              // [stride]: the team's peak, scale / mass, upstream.
  float *packed_, *block_;                    // The chunk as a packed B; a block of the weight.
  float *grad_hidden_, *grad_weight_, *grad_bias_;
};

template <class T>
void run(const Params& p, const std::vector<int64_t>& live, int threads) {
  const Plan plan(p, live.size(), threads);
  const int count = plan.teams * plan.members;
  std::vector<Worker<T>> workers;
  const Arena arena([&](Arena& arena) {
    workers.clear();
    for (int i = 0; i < count; ++i) workers.emplace_back(p, plan, i, arena);
  });
  SpinBarrier barrier;
  parallel(count > 1 ? threads : 1, [&](int rank, int ranks) {
    const FlushDenormals flush;
    const auto each = [&](auto step) {
      for (int i = rank; i < count; i += ranks) step(workers[i]);
    };
    for (int64_t round = 0; round < plan.rounds; ++round) {
      each([&](auto& worker) { worker.score(live.data(), round); });
      barrier.synchronise(ranks);
      each([&](auto& worker) { worker.normalise(); });
      if (p.differentiates()) each([&](auto& worker) { worker.differentiate(round == 0); });
      barrier.synchronise(ranks);
      if (p.grad_hidden) each([&](auto& worker) { worker.join_tokens(); });
    }
    each([&](auto& worker) { worker.join_words(); });
  });
}

}  // namespace

FASTRNN_KERNEL(vocab_cross_entropy_forward) {
  const Params p{args};
  std::vector<int64_t> live;
  live.reserve(p.tokens);
  for (int64_t row = 0; row < p.tokens; ++row) {
    if (p.target[row] != p.ignore_index) {
      require_in_bounds(uint64_t(p.target[row]) < uint64_t(p.words));
      live.push_back(row);
    } else {
      p.losses[row] = 0;
      if (p.grad_hidden) std::fill_n(p.grad_hidden + row * p.size, p.size, 0.0f);
    }
  }
  if (p.grad_weight) prefer_huge_pages(p.grad_weight, p.words * p.size * sizeof(float));
  dispatch(args["dtype"], [&]<class T>(T) { run<T>(p, live, args["threads"]); });
  if (p.total) {
    double total = 0;
    for (const int64_t row : live) total += p.losses[row];
    *p.total = p.mean ? total / live.size() : total;
  }
  return 0;
}

}  // namespace fastrnn
