// Everything that a pass needs before its products and its recurrence, in one launch. The tasks are
// independent, and each has a range of the blocks.
//
// `index_sequences` alone knows how padded, packed and ragged rows lie, and checks them: the
// kernels after it read only the tables that it writes.
#include <numeric>

#include "common/cells/lstm.h"
#include "cuda/rnn/operands.cuh"
#include "cuda/rnn/pass.cuh"

namespace fastrnn::lstm {
namespace {

constexpr int kThreads = kSortWindow, kWarps = kThreads / kWarpSize;

enum Task { kIndex, kPack, kInterleave, kStartState, kClear, kTaskCount };

struct Preparation : Pass {
  struct Parameters {
    const void *w_ih, *w_hh, *b_ih, *b_hh;
  } parameters[2] = {};

  int parts = 1;  // Blocks that share the tables of the same windows.
  int blocks[kTaskCount] = {};
};

struct IndexMemory {
  int64_t totals[kWarps];
  int64_t first_positions[kThreads];
  int lengths[kThreads];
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
    length = offsets_are_sound(begin, end, sequence, p.batch, p.rows) ? end - begin : -1;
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
  for (int64_t i = thread_index(); i < end; i += kThreads)
    total += steps_in_span(p, length_of(p, i));
  for (int bit = 1; bit < kWarpSize; bit *= 2) total += shuffle_xor(total, bit);
  if (lane() == 0) shared.totals[warp()] = total;
  sync_block();
  total = 0;
  for (int i = 0; i < kWarps; ++i) total += shared.totals[i];
  return total;
}

// Fills the tables at a position, which is the `offset`th that `sequence` has in the span.
FASTRNN_DEVICE void index_position(const Preparation& p, int position, int64_t sequence, int length,
                                   int offset) {
  for (int direction = 0; direction < p.directions; ++direction) {
    const bool backwards = p.is_reversed(direction);
    const int time =
        offset + (backwards ? length - p.first_step - steps_in_span(p, length) : p.first_step);
    const int row = row_of(p, sequence, time), cut_time = time + backwards;
    const bool cut = p.resets && cut_time < length && p.resets[row_of(p, sequence, cut_time)];
    const int64_t at = int64_t{direction} * p.capacity + position;
    p.scratch.visits[at] = {row | (cut ? Visit::kCut : 0)};
    if (p.compact) p.scratch.token_rows[at] = row;
  }
}

// Sorts each window by counting, and numbers the positions. A run of windows has `parts` blocks,
// which all do that much and then share out the positions.
FASTRNN_DEVICE void index_sequences(const Preparation& p, int block) {
  IndexMemory& shared = *shared_memory<IndexMemory>();
  const int part = block % p.parts, me = thread_index();
  const int64_t window_count = ceil_div(p.batch, kSortWindow);
  const Range windows = partition(window_count, block / p.parts, p.blocks[kIndex] / p.parts);
  int64_t begin = positions_before(p, windows.begin * kSortWindow, shared);

  for (int64_t window = windows.begin; window < windows.end; ++window) {
    const int64_t first = window * kSortWindow;
    const int count = min(p.batch - first, int64_t{kSortWindow});
    const int length = me < count ? length_of(p, first + me) : 0;
    shared.lengths[me] = length;
    sync_block();

    // Past the capacity, which only a false bound on the tokens reaches, sequences lose their
    // steps.
    int rank = 0;
    int64_t mine = begin, end = begin;
    for (int other = 0; other < count; ++other) {
      const int other_length = shared.lengths[other];
      rank += other_length > length || (other_length == length && other < me);
      end += steps_in_span(p, other_length);
      if (other < me) mine = end;
    }
    const bool fits = end <= p.capacity;
    assert_in_bounds(fits);
    if (part == 0 && me < round_up(count, kTile)) {
      p.scratch.sequences[first + (me < count ? rank : me)] = {me < count ? int(first + me) : -1,
                                                               fits ? steps_in_span(p, length) : 0,
                                                               fits ? int(mine) : 0};
    }
    shared.first_positions[me] = mine;
    sync_block();

    for (int64_t at = begin + part * kThreads + me; fits && at < end; at += p.parts * kThreads) {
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

template <class T>
FASTRNN_DEVICE void pack_recurrent_strip(const Preparation& p, int block) {
  const T* w_hh = static_cast<const T*>(p.parameters[block / p.matrix.strips].w_hh);
  char* panels = p.scratch.panels + int64_t{block} * p.matrix.chunks * panel_bytes(p.planes);
  const auto weight = [&](int row, int depth) {
    const int gate = gate_row(p.backward ? depth : row, p.hidden),
              source = p.backward ? row : depth;
    return entry(w_hh, int64_t{gate} * p.hidden + source, gate >= 0 && source < p.hidden);
  };
  pack_strip<kWarps>(weight, block % p.matrix.strips, p.matrix.chunks, p.planes, panels,
                     p.scratch.row_scales + block * kStripRows);
}

// With a unit's gates side by side, the input product gives each cell one 16-byte load.
FASTRNN_DEVICE void interleave_row(const Preparation& p, int64_t row) {
  const auto& parameters = p.parameters[row / (kGates * p.hidden)];
  const int64_t source = row % kGates * p.hidden + row / kGates % p.hidden;
  constexpr int kBatch = 8;  // Loads in flight.
  for (int64_t first = lane(); first < p.input_size; first += kBatch * kWarpSize) {
    uint32_t bits[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t column = min(first + i * kWarpSize, p.input_size - 1);
      bits[i] = load_bits(parameters.w_ih, source * p.input_size + column, p.dtype);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t column = first + i * kWarpSize;
      if (column >= p.input_size) break;
      store(p.scratch.w_ih, row * p.input_size + column, p.dtype, widen_bits(bits[i], p.dtype));
    }
  }
  if (p.scratch.bias && lane() == 0) {
    p.scratch.bias[row / kGates].items[row % kGates] =
        load(parameters.b_ih, source, p.dtype) + load(parameters.b_hh, source, p.dtype);
  }
}

// For one direction and sequence. An empty sequence's last state is its first.
FASTRNN_DEVICE void start_state(const Preparation& p, int64_t index) {
  float largest_h = 0, largest_mask = 0;
  for (int64_t at = index * p.hidden + lane(); at < (index + 1) * p.hidden; at += kWarpSize) {
    const float h = p.first_step ? p.scratch.carried_h[at] : load(p.first_h, at, p.dtype);
    const float mask = load(p.state_mask, at, p.dtype, 1);
    largest_h = fmaxf(largest_h, fabsf(h * mask));
    largest_mask = fmaxf(largest_mask, fabsf(mask));
    if (p.first_step) continue;
    const float c = load(p.first_c, at, p.dtype);
    p.scratch.carried_h[at] = h;
    p.scratch.carried_c[at] = c;
    store(p.last_h, at, p.dtype, h);
    store(p.last_c, at, p.dtype, c);
  }
  const StateScales scales{scale_for(largest_in_lanes<1, 16>(largest_h)),
                           scale_for(largest_in_lanes<1, 16>(largest_mask))};
  if (lane() == 0) p.scratch.state_scales[index] = scales;
}

// Zeroes a row of the results, if it is padding.
FASTRNN_DEVICE void clear_row(const Preparation& p, int index) {
  const int sequence = index / int(p.steps), time = index % int(p.steps);
  if (time < p.lengths[sequence]) return;
  const int64_t row = row_of(p, sequence, time), width = p.backward ? p.x_width : p.width;
  for (int64_t at = row * width + lane(); at < (row + 1) * width; at += kWarpSize) {
    store(p.backward ? p.grad_x : p.each_h, at, p.dtype, 0.f);
    if (!p.backward) store(p.each_c, at, p.dtype, 0.f);
  }
}

// Zeroes a token that no sequence reaches: in the cache, or in what the large matmuls read.
FASTRNN_DEVICE void clear_token(const Preparation& p, int64_t token) {
  for (int64_t at = token * p.width + lane(); at < (token + 1) * p.width; at += kWarpSize) {
    if (p.backward) {
      with_type(p.dtype, [&]<class T>(T) {
        store_as<T>(true, p.scratch.grad_gates, at, 0.f, 0.f, 0.f, 0.f);
      });
      store(p.scratch.old_h, at, p.dtype, 0.f);
    } else {
      p.old_c[at] = 0;
    }
  }
}

FASTRNN_INLINE int64_t tokens_to_clear(const Preparation& p) {
  return p.lengths && p.cache ? p.capacity : 0;
}

FASTRNN_INLINE int64_t rows_to_clear(const Preparation& p) {
  return p.lengths && p.first_step == 0 && (!p.backward || p.grad_x) ? p.rows : 0;
}

__global__ void __launch_bounds__(kThreads) lstm_prepare(const __grid_constant__ Preparation p) {
  int task = 0, block = block_index();
  while (block >= p.blocks[task]) block -= p.blocks[task++];
  const auto for_each_warp = [&](int64_t count, auto body) {
    for (int64_t i = block * kWarps + warp(); i < count; i += p.blocks[task] * kWarps) body(i);
  };
  if (task == kIndex) {
    index_sequences(p, block);
  } else if (task == kPack) {
    with_type(p.dtype, [&]<class T>(T) { pack_recurrent_strip<T>(p, block); });
  } else if (task == kInterleave) {
    for_each_warp(kGates * p.width, [&](int64_t row) { interleave_row(p, row); });
  } else if (task == kStartState) {
    for_each_warp(p.directions * p.batch, [&](int64_t index) { start_state(p, index); });
  } else {
    for_each_warp(rows_to_clear(p), [&](int64_t index) { clear_row(p, index); });
    if (tokens_to_clear(p)) {
      const int64_t used = positions_before(p, p.batch, *shared_memory<IndexMemory>());
      for_each_warp(p.capacity - used, [&](int64_t spare) { clear_token(p, used + spare); });
    }
    for_each_warp(p.counter_count(), [&](int64_t job) {
      if (lane() == 0) p.scratch.counters[job * Scratch::kCounterStride] = 0;
    });
  }
}

// A packed input's batch sizes are on the host. As parameters of a kernel they reach the device
// without a wait, and a CUDA graph keeps them.
struct Upload {
  static constexpr int kCapacity = 1000;
  int* target;
  int count;
  int values[kCapacity];
};

__global__ void lstm_upload(const __grid_constant__ Upload p) {
  for (int i = thread_index(); i < p.count; i += block_size()) p.target[i] = p.values[i];
}

void upload_step_starts(const Pass& pass, const Stream& stream) {
  int64_t total = 0;
  for (int64_t step = 0; step < pass.steps; ++step) {
    const int64_t size = pass.batch_sizes[step];
    require_in_bounds(0 <= size && size <= (step ? pass.batch_sizes[step - 1] : pass.batch));
    total += size;
  }
  require_in_bounds(total == pass.rows);

  Upload upload{pass.scratch.step_starts};
  for (int64_t step = 0, start = 0; step <= pass.steps; ++step) {
    upload.values[upload.count++] = start;
    if (step < pass.steps) start += pass.batch_sizes[step];
    if (upload.count < Upload::kCapacity && step < pass.steps) continue;
    launch(lstm_upload, stream, {1, kThreads}, upload);
    upload.target += upload.count;
    upload.count = 0;
  }
}

}  // namespace

void prepare(const Pass& pass, const Stream& stream) {
  Preparation p{pass};
  const std::vector<Value>& weights = pass.args["weights"].items;
  const int each = weights.size() / p.directions;
  for (int direction = 0; direction < p.directions; ++direction) {
    const auto weight = [&](int i) -> const void* {
      return i < each ? weights[direction * each + i] : Value{};
    };
    p.parameters[direction] = {weight(0), weight(1), weight(2), weight(3)};
  }
  const bool starting = p.first_step == 0;
  if (p.batch_sizes && starting) upload_step_starts(pass, stream);

  // Each run of windows first adds up the lengths before it, so their number must be bounded.
  const int64_t multiprocessors = device_limits(stream.device).multiprocessors;
  const int64_t runs = std::min(ceil_div(p.batch, kSortWindow), multiprocessors);
  p.parts = std::clamp<int64_t>(p.capacity / (2 * kThreads * runs), 1, multiprocessors / runs);
  const auto blocks_for = [&](int64_t warps) {
    return std::min(ceil_div(warps, kWarps), 8 * multiprocessors);
  };
  p.blocks[kIndex] = runs * p.parts;
  p.blocks[kPack] = starting ? p.directions * p.matrix.strips : 0;
  p.blocks[kInterleave] = starting && p.scratch.w_ih ? blocks_for(kGates * p.width) : 0;
  p.blocks[kStartState] = blocks_for(p.directions * p.batch);
  p.blocks[kClear] =
      blocks_for(std::max({rows_to_clear(p), tokens_to_clear(p), p.counter_count()}));
  const int blocks = std::accumulate(p.blocks, p.blocks + kTaskCount, 0);
  launch(lstm_prepare, stream, {blocks, kThreads, sizeof(IndexMemory)}, p);
}

}  // namespace fastrnn::lstm
