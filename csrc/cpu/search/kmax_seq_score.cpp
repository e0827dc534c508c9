// The k best scores of each row, best first and ties by position.
//
// A long row is spread over at least 2k interleaved buckets. The k-th best of the buckets' maxima
// is a floor under the k best scores, and only about 1.4k scores reach it, or k if the row is
// sorted or constant. Those are then sorted. A thread owns whole rows, except that all threads
// share a row that is a large part of the input.
#include <array>
#include <bit>
#include <numeric>

#include "common/kmax.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/offsets.h"
#include "cpu/runtime/partition.h"
#include "cpu/runtime/threads.h"
#include "cpu/simd/vector.h"

namespace fastrnn {
namespace {

constexpr int32_t kNoKey = INT32_MIN + 1;  // Below every score's, with room to subtract one.
constexpr int64_t kThreadedWork = 24576;
constexpr int kShortRow = 4 * kLanes;  // Sorted whole, since finding a floor would cost more.

FASTRNN_INLINE IntVec load_ints(const int32_t* from) {
  return IntVec(load(reinterpret_cast<const float*>(from)));
}

FASTRNN_INLINE void store_ints(int32_t* to, IntVec v) { memcpy(to, &v, sizeof v); }

// The keys of up to kLanes scores.
template <class T>
FASTRNN_INLINE IntVec load_keys(const T* scores, int64_t count = kLanes) {
  const IntVec keys = order_key(IntVec(load(scores, count)));
  return count >= kLanes ? keys : lane_numbers() < int(count) ? keys : kNoKey;
}

// Calls visit(place, i) for each key, whose place is the number that precede it in a stable sort.
// Quadratic, but all in vectors. The keys must be padded to a whole vector.
template <class Visit>
FASTRNN_INLINE void for_each_place(const int32_t* keys, int count, Visit visit) {
  for (int first = 0; first < count; first += kLanes) {
    const int end = std::min(first + kLanes, count);
    const IntVec own = load_ints(keys + first);
    IntVec place{}, distance = lane_numbers();
    for (int i = 0; i < first; ++i) place -= keys[i] > own - 1;
    for (int i = first; i < end; ++i, distance -= 1) place -= keys[i] > own + (-distance >> 31);
    for (int i = end; i < count; ++i) place -= keys[i] > own;
    int32_t places[kLanes];
    store_ints(places, place);
    for (int i = first; i < end; ++i) visit(places[i - first], i);
  }
}

// A list of (key, position) that sorts stably by falling key.
class Shortlist {
 public:
  int64_t size = 0;
  std::vector<int32_t> keys, positions;

  // Leaves a vector's worth of room past `count` entries.
  void reserve(int64_t count) {
    if (count + kLanes <= std::ssize(keys)) [[likely]]
      return;
    for (auto* array : {&keys, &positions, &spare_keys_, &spare_positions_}) {
      array->resize(count + count / 2 + 8 * kLanes);
    }
  }

  void push(int32_t key, int32_t position) {
    keys[size] = key;
    positions[size++] = position;
  }

  void sort() { size* size <= 4096 * kLanes ? sort_by_places() : sort_by_digits(); }

 private:
  void sort_by_places() {
    store_ints(&keys[size], IntVec{} + kNoKey);
    for_each_place(keys.data(), size, [&](int place, int i) { move_to(place, i); });
    swap_arrays();
  }

  void sort_by_digits() {
    const auto digit = [](int32_t key, int byte) { return (key ^ INT32_MAX) >> 8 * byte & 255; };
    std::array<uint32_t, 256> counts[4] = {};
    for (int64_t i = 0; i < size; ++i) {
      for (int byte = 0; byte < 4; ++byte) ++counts[byte][digit(keys[i], byte)];
    }
    for (int byte = 0; byte < 4; ++byte) {
      auto& next = counts[byte];
      if (next[digit(keys[0], byte)] == size) continue;
      std::exclusive_scan(next.begin(), next.end(), next.begin(), 0u);
      for (int64_t i = 0; i < size; ++i) move_to(next[digit(keys[i], byte)]++, i);
      swap_arrays();
    }
  }

  void move_to(int64_t to, int64_t from) {
    spare_keys_[to] = keys[from];
    spare_positions_[to] = positions[from];
  }

  void swap_arrays() {
    keys.swap(spare_keys_);
    positions.swap(spare_positions_);
  }

  std::vector<int32_t> spare_keys_, spare_positions_;
};

// A key that at least k of the scores reach. Scores past the last whole round are left out.
template <class T>
int32_t find_floor(const T* scores, int64_t length, int64_t k, int64_t buckets, Shortlist& maxima) {
  constexpr int64_t kRoundsInRegisters = 8;
  maxima.reserve(maxima.size = buckets);
  int32_t* best = maxima.keys.data();
  std::fill_n(best, buckets, kNoKey);
  const int64_t whole = length - length % buckets;
  for (int64_t first = 0; first < whole; first += kRoundsInRegisters * buckets) {
    const int64_t end = std::min(first + kRoundsInRegisters * buckets, whole);
    for (int64_t bucket = 0; bucket < buckets; bucket += kLanes) {
      IntVec top = load_ints(best + bucket);
      for (int64_t i = first + bucket; i < end; i += buckets) {
        const IntVec keys = load_keys(scores + i);
        top = keys > top ? keys : top;
      }
      store_ints(best + bucket, top);
    }
  }
  maxima.sort();
  return maxima.keys[k - 1];
}

// Leaves the k best of row[part], or all if there are fewer, in order at the head of `list`.
template <class T>
void select_best(const T* row, Range part, int64_t k, Shortlist& list) {
  const T* scores = row + part.begin;
  const int64_t length = part.size(), buckets = round_up(2 * k, kLanes);
  if (length <= 2 * buckets) {
    list.reserve(list.size = length);
    for (int64_t i = 0; i < length; i += kLanes) {
      store_ints(&list.keys[i], load_keys(scores + i, length - i));
      store_ints(&list.positions[i], lane_numbers() + int(part.begin + i));
    }
    return list.sort();
  }
  int32_t floor = find_floor(scores, length, k, buckets, list);
  int32_t threshold = floor - 1;
  list.size = 0;
  for (int64_t i = 0; i < length; i += kLanes) {
    const IntVec keys = load_keys(scores + i, length - i);
    uint32_t lanes = lanes_above(keys, threshold);
    if (!lanes) [[likely]]
      continue;
    list.reserve(list.size + kLanes);
    for (; lanes; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      list.push(keys[lane], part.begin + i + lane);
    }
    // Periodic scores can crowd into a few buckets and leave the floor low. Then raise it.
    if (list.size > 2 * buckets + kShortRow) {
      list.sort();
      list.size = k;
      floor = list.keys[k - 1];
    }
    // A later score that only equals the floor now loses to k earlier ones.
    if (list.size >= k) threshold = floor;
  }
  list.sort();
}

// `order` lists the row's positions from the best.
template <class T>
FASTRNN_INLINE void write_row(const KmaxParams& p, int64_t row, const int32_t* order) {
  const T* scores = static_cast<const T*>(p.scores) + p.offsets[row];
  const int64_t k = p.k, found = std::min(p.offsets[row + 1] - p.offsets[row], k);
  T* values = static_cast<T*>(p.values) + row * k;
  int64_t* indices = p.indices + row * k;
  for (int64_t slot = 0; slot < found; ++slot) {
    const int64_t position = order[slot];
    indices[slot] = position;
    values[slot] = scores[position];
  }
  std::fill(indices + found, indices + k, -1);
  std::fill(values + found, values + k, minus_infinity<T>());
}

template <class T>
FASTRNN_INLINE void select_row(const KmaxParams& p, int64_t row, Shortlist& list) {
  const T* scores = static_cast<const T*>(p.scores) + p.offsets[row];
  const int64_t length = p.offsets[row + 1] - p.offsets[row];
  if (length > kShortRow) {
    select_best(scores, {0, length}, p.k, list);
    return write_row<T>(p, row, list.positions.data());
  }
  alignas(64) int32_t keys[kShortRow], order[kShortRow];
  for (int i = 0; i < length; i += kLanes) store_ints(keys + i, load_keys(scores + i, length - i));
  for_each_place(keys, length, [&](int place, int i) { order[place] = i; });
  write_row<T>(p, row, order);
}

// The work before a row: its tokens, its slots, and a little for each row.
int64_t work_before(const KmaxParams& p, int64_t row) { return p.offsets[row] + row * (p.k + 16); }

Range partition_rows(const KmaxParams& p, int64_t part, int64_t parts) {
  return partition_by_work(p.rows, [&](int64_t row) { return work_before(p, row); }, part, parts);
}

template <class T>
void select_with_all_threads(const KmaxParams& p, int64_t row, int threads) {
  const T* scores = static_cast<const T*>(p.scores) + p.offsets[row];
  const int64_t length = p.offsets[row + 1] - p.offsets[row];
  std::vector<Shortlist> parts(threads);
  parallel(threads, [&](int rank, int ranks) {
    Shortlist list;
    select_best(scores, partition(length, rank, ranks), p.k, list);
    parts[rank] = std::move(list);
  });
  Shortlist merged;
  merged.reserve(threads * p.k);
  for (const Shortlist& part : parts) {
    for (int64_t i = 0; i < std::min(part.size, p.k); ++i) {
      merged.push(part.keys[i], part.positions[i]);
    }
  }
  merged.sort();
  write_row<T>(p, row, merged.positions.data());
}

template <class T>
void forward(const KmaxParams& p, int threads) {
  if (work_before(p, p.rows) < kThreadedWork) threads = 1;
  const int64_t shared_from =
      threads == 1 ? INT64_MAX : std::max(32768 + 16 * p.k * threads, p.tokens / (2 * threads));
  std::vector<int64_t> shared_rows;
  for (int64_t row = 0; row < p.rows; ++row) {
    const int64_t length = p.offsets[row + 1] - p.offsets[row];
    require_in_bounds(length <= kLongestRow);
    if (length >= shared_from) shared_rows.push_back(row);
  }
  prefer_huge_pages(p.values, p.rows * p.k * sizeof(T));
  prefer_huge_pages(p.indices, p.rows * p.k * sizeof(int64_t));
  for (const int64_t row : shared_rows) select_with_all_threads<T>(p, row, threads);

  const int64_t parts = threads == 1 ? 1 : 8 * threads;
  std::atomic<int64_t> next_part{0};
  parallel(threads, [&](int, int) {
    Shortlist list;
    for (int64_t part; (part = next_part++) < parts;) {
      const Range rows = partition_rows(p, part, parts);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        if (p.offsets[row + 1] - p.offsets[row] < shared_from) select_row<T>(p, row, list);
      }
    }
  });
}

template <class T>
void backward(const KmaxParams& p, int threads) {
  T* grad_scores = static_cast<T*>(p.scores);
  const T* grad_values = static_cast<const T*>(p.values);
  if (work_before(p, p.rows) < 4 * kThreadedWork) threads = 1;
  prefer_huge_pages(grad_scores, p.tokens * sizeof(T));
  parallel(threads, [&](int rank, int ranks) {
    const Range tokens = partition(p.tokens, rank, ranks);
    std::fill_n(grad_scores + tokens.begin, tokens.size(), T{});
  });
  parallel(threads, [&](int rank, int ranks) {
    const Range rows = partition_rows(p, rank, ranks);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t begin = p.offsets[row], length = p.offsets[row + 1] - begin;
      for (int64_t slot = row * p.k; slot < (row + 1) * p.k; ++slot) {
        const int64_t index = p.indices[slot];
        if (index == -1) continue;
        require_in_bounds(index >= 0 && index < length);
        grad_scores[begin + index] = grad_values[slot];
      }
    }
  });
}

FASTRNN_KERNEL(kmax_seq_score_forward) {
  const KmaxParams p(args);
  require_offsets(p.offsets, p.rows, p.tokens);
  dispatch(args["dtype"], [&]<class T>(T) { forward<T>(p, args["threads"]); });
  return 0;
}

FASTRNN_KERNEL(kmax_seq_score_backward) {
  const KmaxParams p(args);
  require_offsets(p.offsets, p.rows, p.tokens);
  dispatch(args["dtype"], [&]<class T>(T) { backward<T>(p, args["threads"]); });
  return 0;
}

}  // namespace
}  // namespace fastrnn
