// One step of beam search: total = score + log_softmax(logits), and each search's best totals.
//
// First a thread owns a hypothesis. It reads the logits once, for their normaliser and for the
// maximum of each block of them. Then a thread owns a search. It keeps the best extensions so far
// in a heap, and looks only into the few blocks whose maxima could enter it.
#include "common/beam_step.h"

#include <bit>
#include <cfloat>
#include <functional>
#include <span>

#include "cpu/runtime/memory.h"
#include "cpu/runtime/offsets.h"
#include "cpu/runtime/threads.h"
#include "cpu/simd/math.h"

namespace fastrnn {
namespace {

constexpr int64_t kBlock = 16 * kLanes;
constexpr int64_t kThreadedLogits = 16384;

FASTRNN_INLINE float greatest(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return max(a, b); });
}

// The vector at `at` of `count` values, with -inf past their end.
template <class T>
FASTRNN_INLINE Vec load_padded(const T* values, int64_t at, int64_t count) {
  return lane_numbers() < int(count - at) ? load(values + at, count - at) : splat(-INFINITY);
}

template <class T>
Normaliser normalise(const T* logits, int64_t words, float score, float* maxima) {
  Vec peaks = splat(-FLT_MAX), sums{};
  const auto block = [&](int64_t first, int count, auto read) __attribute__((always_inline)) {
    Vec top = splat(-INFINITY), terms{};
    for (int i = 0; i < count; i += kLanes) top = max(read(first + i), top);
    const Vec raised = max(top, peaks);
    for (int i = 0; i < count; i += kLanes) terms += exp(read(first + i) - raised);
    sums = sums * exp(peaks - raised) + terms;
    peaks = raised;
    *maxima++ = greatest(top);
  };
  int64_t first = 0;
  for (; first + kBlock <= words; first += kBlock) {
    block(first, kBlock, [&](int64_t at) { return load(logits + at); });
  }
  if (first < words) {
    block(first, words - first, [&](int64_t at) { return load_padded(logits, at, words); });
  }
  const float peak = greatest(peaks);
  return {score, peak, std::log(sum(sums * exp(peaks - peak)))};
}

// In a full beam, as many extensions as it has places reach the lowest of the hypotheses' best.
float guess_bar(const Normaliser* hypotheses, int64_t count, int64_t width) {
  float threshold = count == width ? FLT_MAX : -FLT_MAX;
  for (const Normaliser& each : std::span(hypotheses, count)) {
    if (each.broken()) return -FLT_MAX;
    threshold = std::min(threshold, each.total(each.peak));
  }
  return std::max(threshold, -FLT_MAX);
}

// The best extensions of one search among those that it has been shown.
class TopK {
 public:
  explicit TopK(const BeamParams& p) : p_(p) { heap_.reserve(p.candidates); }

  // Starts afresh, and ignores totals below `threshold`.
  void open(float threshold) {
    heap_.clear();
    threshold_ = threshold;
  }

  bool full() const { return std::ssize(heap_) == p_.candidates; }

  // Whether extensions below the threshold could change nothing.
  bool suffices() const {
    const auto goes_on = [&](const Entry& entry) {
      return !p_.is_end(position_of(entry.order.second));
    };
    return full() || std::ranges::count_if(heap_, goes_on) >= p_.width;
  }

  template <class T>
  void push(const T* logits, const float* maxima, Normaliser normaliser, const bool* banned,
            int slot) {
    const auto consider = [&](int64_t token) {
      const float logit = widen(logits[token]), total = normaliser.total(logit);
      const Entry entry{{total_key(total, slot), normaliser.key(p_, banned, logit, token)}, total};
      return !entry.order.first || !entry.order.second || add(entry);
    };
    if (normaliser.broken()) {
      for (int64_t token = 0; token < p_.words && consider(token);) ++token;
      return;
    }
    for_each_contender(maxima, ceil_div(p_.words, kBlock), normaliser, [&](int64_t block) {
      const int64_t first = block * kBlock, count = std::min(kBlock, p_.words - first);
      for_each_contender(logits + first, count, normaliser, [&](int i) { consider(first + i); });
    });
  }

  void close(int64_t search) {
    std::ranges::sort(heap_, std::greater{}, &Entry::order);
    settle(p_, search, heap_.size(), [&](int i) {
      const auto [major, minor] = heap_[i].order;
      return Choice{{heap_[i].total, int32_t(position_of(minor))}, position_of(major)};
    });
  }

 private:
  struct Entry {
    std::pair<Key, Key> order;  // Of the total and the slot, then of the logit and the token.
    float total;
  };

  // Calls visit(i) where the total for values[i] reaches the threshold.
  template <class T, class Visit>
  FASTRNN_INLINE void for_each_contender(const T* values, int64_t count, Normaliser normaliser,
                                         Visit visit) {
    for (int64_t at = 0; at < count; at += kLanes) {
      const IntVec reached = normaliser.total(load_padded(values, at, count)) >= threshold_;
      for (uint32_t lanes = lanes_above(-reached, 0); lanes; lanes &= lanes - 1) {
        const int64_t i = at + std::countr_zero(lanes);
        if (normaliser.total(widen(values[i])) >= threshold_) visit(i);
      }
    }
  }

  // Whether the entry was good enough.
  bool add(const Entry& entry) {
    if (full()) {
      if (entry.order < heap_.front().order) return false;
      std::ranges::pop_heap(heap_, std::greater{}, &Entry::order);
      heap_.pop_back();
    }
    heap_.push_back(entry);
    std::ranges::push_heap(heap_, std::greater{}, &Entry::order);
    if (full()) threshold_ = std::max(threshold_, heap_.front().total);
    return true;
  }

  const BeamParams& p_;
  std::vector<Entry> heap_;
  float threshold_ = -FLT_MAX;  // No lower total can enter.
};

template <class T>
void forward(const BeamParams& p, int threads) {
  if (p.rows * (p.words + 128) < kThreadedLogits) threads = 1;
  const auto logits = [&](int64_t row) { return static_cast<const T*>(p.logits) + row * p.stride; };
  const int64_t blocks = ceil_div(p.words, kBlock);
  const Scratch<float> maxima(p.rows * blocks);
  const Scratch<Normaliser> normalisers(p.rows);

  // Idle rows cost nothing and come in runs, so the rows are assigned in small parts.
  const int64_t parts = std::min<int64_t>(p.rows, 16 * threads);
  std::atomic<int64_t> next_part{0};
  parallel(threads, [&](int, int) {
    for (int64_t part, search = 0; (part = next_part++) < parts;) {
      const Range rows = partition(p.rows, part, parts);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        while (p.offsets[search + 1] <= row) ++search;
        const float score = p.scores[search * p.width + row - p.offsets[search]];
        normalisers[row] = score == -INFINITY
                               ? Normaliser{score}
                               : normalise(logits(row), p.words, score, &maxima[row * blocks]);
      }
    }
  });
  parallel(p.batch == 1 ? 1 : threads, [&](int rank, int ranks) {
    TopK top(p);
    const Range searches = partition(p.batch, rank, ranks);
    for (int64_t search = searches.begin; search < searches.end; ++search) {
      const Range rows{p.offsets[search], p.offsets[search + 1]};
      const auto hold = [&](float threshold) {
        top.open(threshold);
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          if (normalisers[row].score == -INFINITY) continue;
          const int slot = row - rows.begin;
          top.push(logits(row), &maxima[row * blocks], normalisers[row],
                   p.banned_for(search * p.width + slot), slot);
        }
      };
      // Banned tokens and end tokens can make the guess too high.
      const float guess = guess_bar(normalisers.data() + rows.begin, rows.size(), p.width);
      hold(guess);
      if (guess > -FLT_MAX && !top.suffices()) hold(-FLT_MAX);
      top.close(search);
    }
  });
}

FASTRNN_KERNEL(beam_step_forward) {
  const BeamParams p(args);
  require_offsets(p.offsets, p.batch, p.rows);
  for (int64_t i = 0; i < p.batch; ++i) {
    require_in_bounds(p.offsets[i + 1] - p.offsets[i] <= p.width);
  }
  dispatch(args["dtype"], [&]<class T>(T) { forward<T>(p, args["threads"]); });
  return 0;
}

}  // namespace
}  // namespace fastrnn
