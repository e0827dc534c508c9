// Everything that a pass needs before its matmuls and its recurrence, in one launch. The tasks are
// independent, and each has a range of the blocks.
#include <numeric>

#include "cuda/rnn/index.cuh"

namespace fastrnn::rnn {
namespace {

constexpr int kThreads = kSortWindow, kWarps = kSortWarps;

enum Task { kIndex, kPack, kInterleave, kStartState, kClear, kTaskCount };

struct Preparation : Pass {
  struct Parameters {
    const void *w_ih, *w_hh, *b_ih, *b_hh;
  } parameters[2] = {};

  int parts = 1;  // Blocks that share the tables of the same windows.
  int blocks[kTaskCount] = {};
};

template <class T>
FASTRNN_DEVICE void pack_recurrent_m_tile(const Preparation& p, int block) {
  const T* w_hh = static_cast<const T*>(p.parameters[block / p.matrix.m_tiles].w_hh);
  char* panels = p.scratch.panels + int64_t{block} * p.matrix.k_tiles * panel_bytes(p.halves);
  const auto weight = [&](int row, int k) {
    const int source = weight_row(p.backward ? k : row, p.hidden, p.recurrent_slots);
    const int unit = p.backward ? row : k;
    return entry(w_hh, int64_t{source} * p.hidden + unit, source >= 0 && unit < p.hidden);
  };
  pack_m_tile<kWarps>(weight, block % p.matrix.m_tiles, p.matrix.k_tiles, p.halves, panels,
                      p.scratch.row_scales + block * kMTile);
}

// With a unit's slots side by side, the input matmul gives each cell one 16-byte load.
FASTRNN_DEVICE void interleave_row(const Preparation& p, int64_t row) {
  const auto& parameters = p.parameters[row / (kSlots * p.hidden)];
  const int slot = row % kSlots, unit = row / kSlots % p.hidden;
  const int gate = p.input_slots.gate_in[slot];
  const int64_t source = int64_t{max(gate, 0)} * p.hidden + unit;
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
      const float weight = gate < 0 ? 0 : widen_bits(bits[i], p.dtype);
      store(p.scratch.w_ih, row * p.input_size + column, p.dtype, weight);
    }
  }
  if (p.scratch.bias && lane() == 0) {
    const auto bias = [&](const void* tensor, const SlotMap& map) {
      const int gate = map.gate_in[slot];
      return gate < 0 ? 0 : load(tensor, gate * p.hidden + unit, p.dtype);
    };
    p.scratch.bias[row / kSlots].items[slot] =
        bias(parameters.b_ih, p.input_slots) + bias(parameters.b_hh, p.recurrent_slots);
  }
}

// Forward, for one direction and sequence. An empty sequence's last state is its first.
FASTRNN_DEVICE void start_state(const Preparation& p, int64_t index) {
  float largest_h = 0, largest_mask = 0;
  for (int64_t at = index * p.hidden + lane(); at < (index + 1) * p.hidden; at += kWarpSize) {
    const float h = p.first_step ? p.scratch.carried_h[at] : load(p.h0, at, p.dtype);
    const float mask = load(p.state_mask, at, p.dtype, 1);
    largest_h = fmaxf(largest_h, fabsf(h * mask));
    largest_mask = fmaxf(largest_mask, fabsf(mask));
    if (p.first_step) continue;
    const float state = p.has_cell_state ? load(p.c0, at, p.dtype) : h;
    p.scratch.carried_h[at] = h;
    p.scratch.carried_state[at] = state;
    store(p.results.hn, at, p.dtype, h);
    store(p.results.cn, at, p.dtype, state);
  }
  const float first = scale_for(largest_in_lanes<1, 16>(largest_h));
  const float bounded = scale_for(largest_in_lanes<1, 16>(largest_mask));
  const bool stays_large = !p.has_cell_state && first < bounded;
  const int last_large = stays_large ? first_reset_of(p, index / p.batch, index % p.batch) : 0;
  if (lane() == 0) p.scratch.state_scales[index] = {first, bounded, last_large};
}

// The same backward.
FASTRNN_DEVICE void start_gradient(const Preparation& p, int64_t index) {
  for (int64_t at = index * p.hidden + lane(); at < (index + 1) * p.hidden; at += kWarpSize) {
    const float dh = load(p.grads.hn, at, p.dtype), dc = load(p.grads.cn, at, p.dtype);
    p.scratch.carried_h[at] = dh;
    p.scratch.carried_state[at] = dc;
    store(p.grads.h0, at, p.dtype, dh);
    store(p.grads.c0, at, p.dtype, dc);
  }
}

// Zeroes a row of the results, if it is padding.
FASTRNN_DEVICE void clear_row(const Preparation& p, int index) {
  const int sequence = index / int(p.steps), time = index % int(p.steps);
  if (time < p.lengths[sequence]) return;
  const int64_t row = row_of(p, sequence, time), width = p.backward ? p.x_width : p.width;
  for (int64_t at = row * width + lane(); at < (row + 1) * width; at += kWarpSize) {
    store(p.backward ? p.grads.x : p.results.out, at, p.dtype, 0.f);
    store(p.results.cells, at, p.dtype, 0.f);
  }
}

// Zeroes a token that no sequence reaches: in the cache, or in what the large matmuls read.
FASTRNN_DEVICE void clear_token(const Preparation& p, int64_t token) {
  for (int64_t at = token * p.width + lane(); at < (token + 1) * p.width; at += kWarpSize) {
    if (p.backward) {
      with_type(p.dtype, [&]<class T>(T) {
        store_as<T>(true, p.scratch.grad_slots, at, 0.f, 0.f, 0.f, 0.f);
      });
      store(p.scratch.old_h, at, p.dtype, 0.f);
    } else {
      p.old_state[at] = 0;
    }
  }
}

FASTRNN_INLINE int64_t tokens_to_clear(const Preparation& p) {
  return p.lengths && p.cache ? p.capacity : 0;
}

FASTRNN_INLINE int64_t rows_to_clear(const Preparation& p) {
  return p.lengths && p.first_step == 0 && (!p.backward || p.grads.x) ? p.rows : 0;
}

__global__ void __launch_bounds__(kThreads) rnn_prepare(const __grid_constant__ Preparation p) {
  int task = 0, block = block_index();
  while (block >= p.blocks[task]) block -= p.blocks[task++];
  const auto for_each_warp = [&](int64_t count, auto body) {
    for (int64_t i = block * kWarps + warp(); i < count; i += p.blocks[task] * kWarps) body(i);
  };
  if (task == kIndex) {
    index_sequences(p, block, p.blocks[kIndex], p.parts);
  } else if (task == kPack) {
    with_type(p.dtype, [&]<class T>(T) { pack_recurrent_m_tile<T>(p, block); });
  } else if (task == kInterleave) {
    for_each_warp(kSlots * p.width, [&](int64_t row) { interleave_row(p, row); });
  } else if (task == kStartState) {
    for_each_warp(p.directions * p.batch, [&](int64_t index) {
      p.backward ? start_gradient(p, index) : start_state(p, index);
    });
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
// without synchronising, and a CUDA graph keeps them.
struct Upload {
  static constexpr int kCapacity = 1000;
  int* target;
  int count;
  int values[kCapacity];
};

__global__ void rnn_upload(const __grid_constant__ Upload p) {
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
    launch(rnn_upload, stream, {1, kThreads}, upload);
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
  p.blocks[kPack] = starting ? p.directions * p.matrix.m_tiles : 0;
  p.blocks[kInterleave] = starting && p.scratch.w_ih ? blocks_for(kSlots * p.width) : 0;
  p.blocks[kStartState] = blocks_for(p.directions * p.batch);
  p.blocks[kClear] =
      blocks_for(std::max({rows_to_clear(p), tokens_to_clear(p), p.counter_count()}));
  const int blocks = std::accumulate(p.blocks, p.blocks + kTaskCount, 0);
  launch(rnn_prepare, stream, {blocks, kThreads, sizeof(IndexMemory)}, p);
}

}  // namespace fastrnn::rnn
