// One step of beam search: total = score + log_softmax(logits), and each search's best totals.
//
// In the first kernel a block owns a hypothesis: it normalises the logits and offers the best. In
// the second a block owns a search: it selects the best offers, and one thread does the books.
#include <cfloat>

#include "common/beam_step.h"
#include "cuda/search/shortlist.cuh"

namespace fastrnn {
namespace {

struct Plan : BeamParams {
  Extension* offers;  // [rows, offered]: each hypothesis's best extensions, in order.
  int offered;
  Shortlist own, joint;  // For the tokens of a hypothesis, and for the offers of a search.

  explicit Plan(const Args& args)
      : BeamParams(args),
        offers(args["offers"]),
        offered(args["offered"]),
        own(offered),
        joint(candidates) {}
};

// The rows of a search, or none if its offsets are invalid.
FASTRNN_DEVICE Range rows_of(const BeamParams& p, int64_t search) {
  const int64_t begin = p.offsets[search], end = p.offsets[search + 1];
  const bool valid = 0 <= begin && begin <= end && end <= p.rows && end - begin <= p.width;
  assert_in_bounds(valid);
  return valid ? Range{begin, end} : Range{0, 0};
}

// The sum of exp(logit - peak) over some logits.
struct Mass {
  float peak = -FLT_MAX, sum = 0;

  FASTRNN_DEVICE void raise(float to) {
    sum *= expf(peak - to);
    peak = to;
  }

  // Every lane gets the whole warp's.
  FASTRNN_DEVICE void join_warp() {
    float top = peak;
    for (int mask = kWarpSize / 2; mask; mask /= 2) top = fmaxf(top, shuffle_xor(top, mask));
    raise(top);
    for (int mask = kWarpSize / 2; mask; mask /= 2) sum += shuffle_xor(sum, mask);
  }
};

template <class T>
FASTRNN_DEVICE Normaliser normalise(const T* logits, uint32_t words, float score) {
  Mass mass;
  for (uint32_t first = thread_index(); first < words; first += kChunk) {
    float values[kKeysPerThread], top = mass.peak;
#pragma unroll
    for (int j = 0; j < kKeysPerThread; ++j) {
      const uint32_t i = first + j * kThreads;
      values[j] = i < words ? widen(logits[i]) : -INFINITY;
      top = fmaxf(top, values[j]);
    }
    mass.raise(top);
#pragma unroll
    for (int j = 0; j < kKeysPerThread; ++j) mass.sum += expf(values[j] - top);
  }
  mass.join_warp();
  const int lane = thread_index() % kWarpSize;
  Mass* warps = shared_memory<Mass>();
  if (lane == 0) warps[thread_index() / kWarpSize] = mass;
  sync_block();
  mass = lane < kWarps ? warps[lane] : Mass{};
  mass.join_warp();
  sync_block();  // The shortlist takes the shared memory next.
  return {score, mass.peak, logf(mass.sum)};
}

// Sorts the greatest of key(i), for i < count, to the head of the shared memory.
template <class KeyOf>
FASTRNN_DEVICE int select_among(const Shortlist& list, uint32_t count, KeyOf key) {
  return list.select(count, [&](auto visit) { for_each_chunk(count, key, visit); });
}

template <class T>
__global__ void __launch_bounds__(kThreads) offer(const __grid_constant__ Plan p) {
  const Range rows = rows_of(p, block_index() / uint32_t(p.width));
  const int64_t row = rows.begin + block_index() % uint32_t(p.width);
  if (row >= rows.end) return;
  const T* logits = static_cast<const T*>(p.logits) + row * p.stride;
  Normaliser normaliser{p.scores[block_index()], 0, 0};
  int found = 0;
  if (normaliser.score != -INFINITY) {
    normaliser = normalise(logits, p.words, normaliser.score);
    found = select_among(p.own, p.words, [&](uint32_t i) {
      return normaliser.key(p, p.banned_for(block_index()), widen(logits[i]), i);
    });
  }
  for (int i = thread_index(); i < p.offered; i += kThreads) {
    Extension extension{-INFINITY, -1};
    if (i < found) {
      extension.token = position_of(shared_memory<Key>()[i]);
      extension.total = normaliser.total(widen(logits[extension.token]));
    }
    p.offers[row * p.offered + i] = extension;
  }
}

__global__ void __launch_bounds__(kThreads) take(const __grid_constant__ Plan p) {
  if (block_index() == 0) assert_in_bounds(p.offsets[0] == 0 && p.offsets[p.batch] == p.rows);
  if (block_index() >= p.batch) return;
  const Range rows = rows_of(p, block_index());
  const Extension* offers = p.offers + rows.begin * p.offered;
  // The offers are read across, so that the best ones fall into different groups.
  const uint32_t slots = rows.size(), offered = p.offered;
  const int found = select_among(p.joint, slots * offered, [&](uint32_t i) {
    const uint32_t position = i % slots * offered + i / slots;
    return total_key(offers[position].total, position);
  });
  if (thread_index() != 0) return;
  settle(p, block_index(), found, [&](int i) {
    const uint32_t position = position_of(shared_memory<Key>()[i]);
    return Choice{offers[position], position / offered};
  });
}

FASTRNN_KERNEL(beam_step_forward) {
  const Stream stream(args);
  const Plan p(args);
  dispatch(args["dtype"], [&]<class T>(T) {
    launch(offer<T>, stream, {p.batch * p.width, kThreads, p.own.shared_bytes()}, p);
  });
  launch(take, stream, {std::max<int64_t>(p.batch, 1), kThreads, p.joint.shared_bytes()}, p);
  return 0;
}

}  // namespace
}  // namespace fastrnn
