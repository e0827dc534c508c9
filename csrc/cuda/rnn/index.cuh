// Builds the tables of sequences and visits, in blocks of kSortWindow threads.
//
// Only this file knows how padded, packed and ragged rows lie, and it checks them. The kernels
// after the first read only its tables.
#pragma once

#include "cuda/rnn/operands.cuh"
#include "cuda/rnn/pass.cuh"

namespace fastrnn::rnn {

constexpr int kSortWarps = kSortWindow / kWarpSize;

struct IndexMemory {
  int64_t totals[kSortWarps];
  int64_t first_positions[kSortWindow];
  int lengths[kSortWindow];
};

// Zero for a sequence whose length or offsets are bad.
FASTRNN_DEVICE int length_of(const Pass& p, int64_t sequence) {
  if (p.batch_sizes) {  // The steps whose batch reaches this sequence. The host has checked them.
    int low = 0, high = p.steps;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (p.scratch.step_starts[middle + 1] - p.scratch.step_starts[middle] > sequence) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
  int64_t length = p.lengths ? p.lengths[sequence] : p.steps;
  if (p.offsets) {
    const int64_t begin = p.offsets[sequence], end = p.offsets[sequence + 1];
    length = offsets_are_valid(begin, end, sequence, p.batch, p.rows) ? end - begin : -1;
  }
  const bool in_bounds = 0 <= length && length <= p.steps;
  assert_in_bounds(in_bounds);
  return in_bounds ? length : 0;
}

FASTRNN_DEVICE int row_of(const Pass& p, int64_t sequence, int time) {
  if (p.batch_sizes) return p.scratch.step_starts[time] + sequence;
  return p.offsets ? p.offsets[sequence] + time : sequence * p.batch_stride + time * p.time_stride;
}

FASTRNN_DEVICE int steps_in_span(const Pass& p, int length) {
  return max(min(length - p.first_step, p.span), 0);
}

// The positions of all sequences before `end`.
FASTRNN_DEVICE int64_t positions_before(const Pass& p, int64_t end, IndexMemory& shared) {
  int64_t total = 0;
  for (int64_t i = thread_index(); i < end; i += kSortWindow)
    total += steps_in_span(p, length_of(p, i));
  for (int bit = 1; bit < kWarpSize; bit *= 2) total += shuffle_xor(total, bit);
  if (lane() == 0) shared.totals[warp()] = total;
  sync_block();
  total = 0;
  for (int i = 0; i < kSortWarps; ++i) total += shared.totals[i];
  return total;
}

// What a direction finds at the `offset`th position that `sequence` has in the span.
FASTRNN_DEVICE Visit visit_of(const Pass& p, int direction, int64_t sequence, int length,
                              int offset) {
  const bool reversed = p.is_reversed(direction);
  const int time =
      offset + (reversed ? length - p.first_step - steps_in_span(p, length) : p.first_step);
  const int reset_time = time + reversed;
  const bool reset = p.resets && reset_time < length && p.resets[row_of(p, sequence, reset_time)];
  return {row_of(p, sequence, time) | (reset ? Visit::kReset : 0)};
}

// For a whole warp: the first step of the span at which a sequence is reset, or INT32_MAX.
FASTRNN_DEVICE int first_reset_of(const Pass& p, int direction, int64_t sequence) {
  if (!p.resets) return INT32_MAX;
  const int length = length_of(p, sequence), steps = steps_in_span(p, length);
  int first = INT32_MAX;
  for (int step = lane(); step < min(steps, first); step += kWarpSize) {
    const int offset = p.is_reversed(direction) ? steps - 1 - step : step;
    if (visit_of(p, direction, sequence, length, offset).reset()) first = step;
  }
  for (int bit = 1; bit < kWarpSize; bit *= 2) first = min(first, shuffle_xor(first, bit));
  return first;
}

FASTRNN_DEVICE void index_position(const Pass& p, int position, int64_t sequence, int length,
                                   int offset) {
  for (int direction = 0; direction < p.directions; ++direction) {
    const Visit visit = visit_of(p, direction, sequence, length, offset);
    const int64_t at = int64_t{direction} * p.capacity + position;
    p.scratch.visits[at] = visit;
    if (p.compact) p.scratch.token_rows[at] = visit.row();
  }
}

// Sorts each window by counting, and numbers the positions. A run of windows has `parts` blocks,
// which all do that much and then partition the positions.
FASTRNN_DEVICE void index_sequences(const Pass& p, int block, int blocks, int parts) {
  IndexMemory& shared = *shared_memory<IndexMemory>();
  const int part = block % parts, me = thread_index();
  const int64_t window_count = ceil_div(p.batch, kSortWindow);
  const Range windows = partition(window_count, block / parts, blocks / parts);
  int64_t begin = positions_before(p, windows.begin * kSortWindow, shared);

  for (int64_t window = windows.begin; window < windows.end; ++window) {
    const int64_t first = window * kSortWindow;
    const int count = min(p.batch - first, int64_t{kSortWindow});
    const int length = me < count ? length_of(p, first + me) : 0;
    shared.lengths[me] = length;
    sync_block();

    // Past the capacity, which only a false bound on the tokens reaches, sequences lose their
    // steps.
    int place = 0;
    int64_t mine = begin, end = begin;
    for (int other = 0; other < count; ++other) {
      const int other_length = shared.lengths[other];
      place += other_length > length || (other_length == length && other < me);
      end += steps_in_span(p, other_length);
      if (other < me) mine = end;
    }
    const bool fits = end <= p.capacity;
    assert_in_bounds(fits);
    if (part == 0 && me < round_up(count, kTile)) {
      p.scratch.sequences[first + (me < count ? place : me)] = {me < count ? int(first + me) : -1,
                                                                fits ? steps_in_span(p, length) : 0,
                                                                fits ? int(mine) : 0};
    }
    shared.first_positions[me] = mine;
    sync_block();

    for (int64_t at = begin + part * kSortWindow + me; fits && at < end;
         at += parts * kSortWindow) {
      int owner = 0;  // The last sequence that starts at or before `at`.
      for (int leap = kSortWindow / 2; leap > 0; leap /= 2) {
        if (shared.first_positions[owner + leap] <= at) owner += leap;
      }
      index_position(p, at, first + owner, shared.lengths[owner],
                     at - shared.first_positions[owner]);
    }
    if (fits) begin = end;
    sync_block();  // The next window overwrites the lengths.
  }
  if (p.compact && windows.end == window_count && part == 0 && me == 0) {
    *p.token_count() = begin <= p.capacity ? begin : 0;
  }
}

}  // namespace fastrnn::rnn
