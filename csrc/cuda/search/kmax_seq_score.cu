// The k best scores of each row, best first and ties by position.
//
// A score and its position make one 64-bit key, so keys never tie and any order of work gives the
// same result. The host knows no row's length, so the kernels choose for themselves:
//
// - A warp ranks a short row by counting.
// - A block selects from a longer one, with a `Shortlist`.
// - Before that, many blocks reduce each aligned tile that lies inside one row to a *summary* of
//   its k best keys, and runs of summaries to summaries of a higher level. A row's block reads the
//   highest summaries that fit, and only the ends of the row itself.
#include "cuda/search/shortlist.cuh"

namespace fastrnn {
namespace {

constexpr int kShortRow = 128;
constexpr int kTile = 8192;

// Level 0 is the tokens, level 1 the tiles, and each higher level joins `fan` units of the last.
struct Plan : KmaxParams {
  Key* summaries;  // k keys for each unit of level 1, then of level 2, and so on.
  int levels;      // The highest level whose summaries are written.
  int fan;
  Shortlist list;

  explicit Plan(const Args& args)
      : KmaxParams(args),
        summaries(args["summaries"]),
        levels(0),
        fan(std::max<int64_t>(8, kTile / k)),
        list(k) {}

  FASTRNN_INLINE int64_t span(int level) const {
    int64_t span = level ? kTile : 1;
    for (int higher = 1; higher < level; ++higher) span *= fan;
    return span;
  }

  FASTRNN_INLINE int64_t keys_below(int level) const {
    int64_t keys = 0;
    for (int lower = 1; lower < level; ++lower) keys += tokens / span(lower) * k;
    return keys;
  }

  // A level pays for its launch only if a row could hold two of its units.
  int levels_wanted() const {
    int level = 0;
    while (2 * span(level + 1) <= std::min(tokens, kLongestRow)) ++level;
    return level;
  }
};

// The tokens of a row, or none if its offsets are invalid.
FASTRNN_DEVICE Range tokens_of(const KmaxParams& p, int64_t row) {
  const int64_t begin = p.offsets[row], end = p.offsets[row + 1];
  const bool valid = 0 <= begin && begin <= end && end <= p.tokens && end - begin <= kLongestRow;
  assert_in_bounds(valid);
  return valid ? Range{begin, end} : Range{0, 0};
}

FASTRNN_DEVICE void check_ends(const KmaxParams& p) {
  if (block_index() != 0 || thread_index() != 0) return;
  assert_in_bounds(p.offsets[0] == 0 && p.offsets[p.rows] == p.tokens);
}

// `for_each_chunk` over each run of the keys that stand for `part` of a row.
template <class T, class Visit>
FASTRNN_DEVICE void walk(const Plan& p, int64_t row_begin, Range part, Visit visit) {
  const T* scores = static_cast<const T*>(p.scores);
  for (int level = 0; part.size() > 0; ++level) {
    const int fan = level ? p.fan : kTile;
    Range joined{ceil_div(part.begin, fan), part.end / fan};
    if (level == p.levels || joined.size() <= 0) joined = {0, 0};
    const Key* summaries = p.summaries + p.keys_below(level);
    for (int side = 0; side < (joined.size() ? 2 : 1); ++side) {
      const int64_t begin = side ? joined.end * fan : part.begin;
      const uint32_t units = (side || !joined.size() ? part.end : joined.begin * fan) - begin;
      // Summaries are read across, so that their best keys fall into different groups.
      const auto key = [&](uint32_t i) {
        return level ? summaries[(begin + i % units) * p.k + i / units]
                     : make_key(scores[begin + i], begin - row_begin + i);
      };
      for_each_chunk(level ? units * p.k : units, key, visit);
    }
    part = joined;
  }
}

template <class T>
FASTRNN_DEVICE int select_best(const Plan& p, int64_t row_begin, Range part) {
  return p.list.select(part.size(), [&](auto visit) { walk<T>(p, row_begin, part, visit); });
}

// A block writes the summary of one unit of level p.levels + 1, if the unit lies inside one row.
template <class T>
__global__ void __launch_bounds__(kThreads) summarise(Plan p) {
  const int64_t span = p.span(p.levels + 1);
  const Range unit{block_index() * span, (block_index() + 1) * span};
  int64_t row = 0;
  for (int64_t last = p.rows - 1; row < last;) {
    const int64_t middle = (row + last + 1) / 2;
    if (p.offsets[middle] <= unit.begin) {
      row = middle;
    } else {
      last = middle - 1;
    }
  }
  const Range tokens = tokens_of(p, row);
  if (tokens.begin > unit.begin || tokens.end < unit.end) return;
  const int found = select_best<T>(p, tokens.begin, unit);
  Key* summary = p.summaries + p.keys_below(p.levels + 1) + block_index() * p.k;
  for (int i = thread_index(); i < found; i += kThreads) summary[i] = shared_memory<Key>()[i];
}

// A position outside the row makes a spare slot.
template <class T>
FASTRNN_DEVICE void write_slot(const Plan& p, int64_t row, Range tokens, int slot,
                               uint32_t position) {
  const bool real = position < tokens.size();
  static_cast<T*>(p.values)[row * p.k + slot] =
      real ? static_cast<const T*>(p.scores)[tokens.begin + position] : minus_infinity<T>();
  p.indices[row * p.k + slot] = real ? int64_t{position} : -1;
}

template <class T>
FASTRNN_DEVICE void rank_short_row(const Plan& p, int64_t row, Range tokens) {
  const int lane = thread_index() % kWarpSize, length = tokens.size();
  Key* keys = shared_memory<Key>() + thread_index() / kWarpSize * kShortRow;
  for (int i = lane; i < length; i += kWarpSize) {
    keys[i] = make_key(static_cast<const T*>(p.scores)[tokens.begin + i], i);
  }
  sync_warp();
  for (int i = lane; i < length; i += kWarpSize) {
    const Key own = keys[i];
    int rank = 0;
    for (int other = 0; other < length; ++other) rank += keys[other] > own;
    if (rank < p.k) write_slot<T>(p, row, tokens, rank, i);
  }
  for (int slot = length + lane; slot < p.k; slot += kWarpSize) {
    write_slot<T>(p, row, tokens, slot, ~0u);
  }
}

// A block owns up to kWarps rows, a grid apart: first the short ones at once, then the rest in
// turn.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) select_rows(Plan p) {
  check_ends(p);
  const int64_t own = block_index() + int64_t{thread_index() / kWarpSize} * grid_size();
  if (own < p.rows) {
    const Range tokens = tokens_of(p, own);
    if (tokens.size() <= kShortRow) rank_short_row<T>(p, own, tokens);
  }
  for (int64_t row = block_index(); row < p.rows; row += grid_size()) {
    const Range tokens = tokens_of(p, row);
    if (tokens.size() <= kShortRow) continue;
    sync_block();  // The previous rows have finished with the shared memory.
    const int found = select_best<T>(p, tokens.begin, tokens);
    for (int slot = thread_index(); slot < p.k; slot += kThreads) {
      const Key key = slot < found ? shared_memory<Key>()[slot] : 0;
      write_slot<T>(p, row, tokens, slot, position_of(key));
    }
  }
}

// A thread owns a slot. The gradient starts as zeros.
template <class T>
__global__ void scatter(KmaxParams p) {
  check_ends(p);
  const int64_t slot = int64_t{block_index()} * kThreads + thread_index();
  if (slot >= p.rows * p.k) return;
  const Range tokens = tokens_of(p, slot / p.k);
  const int64_t index = p.indices[slot];
  const bool real = 0 <= index && index < tokens.size();
  assert_in_bounds(real || index == -1);
  if (real) static_cast<T*>(p.scores)[tokens.begin + index] = static_cast<T*>(p.values)[slot];
}

// The number of keys that `summaries` must hold.
FASTRNN_KERNEL(kmax_seq_score_workspace) {
  const Plan plan(args);
  return plan.keys_below(plan.levels_wanted() + 1);
}

FASTRNN_KERNEL(kmax_seq_score_forward) {
  const Stream stream(args);
  Plan plan(args);
  // Rows that may be long get a block each, until the device is full.
  const int64_t resident = 4 * device_limits(stream.device).multiprocessors;
  const int64_t spread = std::min({plan.rows, plan.tokens / kShortRow, resident});
  const int64_t blocks = std::max({ceil_div(plan.rows, kWarps), spread, int64_t{1}});
  dispatch(args["dtype"], [&]<class T>(T) {
    for (const int wanted = plan.rows ? plan.levels_wanted() : 0; plan.levels < wanted;
         ++plan.levels) {
      const int64_t units = plan.tokens / plan.span(plan.levels + 1);
      launch(summarise<T>, stream, {units, kThreads, plan.list.shared_bytes()}, plan);
    }
    launch(select_rows<T>, stream, {blocks, kThreads, plan.list.shared_bytes()}, plan);
  });
  return 0;
}

FASTRNN_KERNEL(kmax_seq_score_backward) {
  const KmaxParams p(args);
  const Grid grid{std::max<int64_t>(1, ceil_div(p.rows * p.k, kThreads)), kThreads};
  dispatch(args["dtype"], [&]<class T>(T) { launch(scatter<T>, Stream(args), grid, p); });
  return 0;
}

}  // namespace
}  // namespace fastrnn
