// How a block finds the k greatest of many keys. It deals them out to at least 2k groups, takes the
// k-th best of the groups' maxima as a floor, and sorts the few keys that reach it.
#pragma once

#include <algorithm>
#include <bit>

#include "common/kmax.h"
#include "cuda/runtime/device.cuh"

namespace fastrnn {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kKeysPerThread = 4;  // Between two looks at how full the shortlist is.
constexpr int kChunk = kKeysPerThread * kThreads;

// A bitonic sort, by falling key, of a list that the whole block can see.
FASTRNN_DEVICE void sort(Key* list, int count) {
  const int size = count <= 1 ? 1 : 1 << (32 - leading_zeros(count - 1));
  for (int i = count + thread_index(); i < size; i += kThreads) list[i] = 0;
  sync_block();
  for (int run = 2; run <= size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      for (int pair = thread_index(); pair < size / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (distance - 1)), high = low + distance;
        const Key a = list[low], b = list[high];
        if ((a < b) == !(low & run)) {
          list[low] = b;
          list[high] = a;
        }
      }
      sync_block();
    }
  }
}

// Calls visit(first, keys) for each chunk of a run of `count` keys. keys[j] is key(first + j *
// kThreads + thread_index()), or zero past the run's end.
template <class KeyOf, class Visit>
FASTRNN_DEVICE void for_each_chunk(uint32_t count, KeyOf key, Visit visit) {
  for (uint32_t first = 0; first < count; first += kChunk) {
    Key keys[kKeysPerThread];
#pragma unroll
    for (int j = 0; j < kKeysPerThread; ++j) {
      const uint32_t i = first + j * kThreads + thread_index();
      keys[j] = i < count ? key(i) : 0;
    }
    visit(first, keys);
  }
}

class Shortlist {
 public:
  explicit Shortlist(int k)
      : k_(k),
        groups_(std::max<int>(kThreads, std::bit_ceil(uint32_t(2 * k)))),
        capacity_(groups_ <= 2 * kThreads ? 2 * kChunk : 2 * kLargestK) {}

  int64_t shared_bytes() const { return (capacity_ + 1) * sizeof(Key); }

  // Sorts the k greatest keys other than zero, or all if there are fewer, to the head of the
  // block's shared memory, and returns how many that is. walk(visit) takes `visit` through at most
  // `most` keys, with `for_each_chunk`.
  template <class Walk>
  FASTRNN_DEVICE int select(int64_t most, Walk walk) const {
    Key* list = shared_memory<Key>();
    int* size = reinterpret_cast<int*>(list + capacity_);
    Key floor = most <= groups_ ? 0 : find_floor(walk, list);
    if (thread_index() == 0) *size = 0;
    sync_block();  // All have read the floor, whose place the list now takes.
    int count = 0;
    walk([&](uint32_t, const Key* keys) {
      if (count + kChunk > capacity_) {
        sort(list, count);
        floor = list[k_ - 1];
        if (thread_index() == 0) *size = k_;
        sync_block();
      }
#pragma unroll
      for (int j = 0; j < kKeysPerThread; ++j) {
        if (keys[j] && keys[j] >= floor) list[atomic_add(size, 1)] = keys[j];
      }
      sync_block();
      count = *size;
      sync_block();  // All must agree on the count before it moves again.
    });
    sort(list, count);
    return min(count, k_);
  }

 private:
  // A key that at least k of the keys reach, or zero. No two threads share a group.
  template <class Walk>
  FASTRNN_DEVICE Key find_floor(Walk walk, Key* maxima) const {
    for (int i = thread_index(); i < groups_; i += kThreads) maxima[i] = 0;
    walk([&](uint32_t first, const Key* keys) {
#pragma unroll
      for (int j = 0; j < kKeysPerThread; ++j) {
        Key& best = maxima[(first + j * kThreads + thread_index()) & (groups_ - 1)];
        if (keys[j] > best) best = keys[j];
      }
    });
    sort(maxima, groups_);
    return maxima[k_ - 1];
  }

  int k_, groups_, capacity_;
};

}  // namespace
}  // namespace fastrnn
