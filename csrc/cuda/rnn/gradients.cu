// Finishes the gradients of a layer's parameters. One launch sums those of the biases and peepholes
// over runs of tokens. Another adds up all partial sums in a fixed order, and puts their rows back
// in PyTorch's order: by gate, then by unit.
#include "cuda/rnn/pass.cuh"

namespace fastrnn::rnn {
namespace {

constexpr int kThreads = 256;

// A thread takes one unit over one run.
__global__ void __launch_bounds__(kThreads) rnn_sum_units(const __grid_constant__ Pass p) {
  const int64_t index = int64_t{block_index()} * kThreads + thread_index();
  const int run = index / p.width, column = index % p.width;
  if (run >= p.token_runs()) return;
  const int count = p.compact ? *p.token_count() : p.capacity;
  const int runs = Pass::runs_for(count);
  const Range tokens = run < runs ? partition(count, run, runs) : Range{};
  UnitSums sums{};
  with_type(p.dtype, [&]<class T>(T) {
    const auto* grad_slots = static_cast<const Packet<T, kSlots>*>(p.scratch.grad_slots);
#pragma unroll 8
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const Packet<T, kSlots> dz = grad_slots[token * p.width + column];
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) sums.items[slot] += widen(dz.items[slot]);
    }
    if (!p.peepholes) return;
#pragma unroll 4
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int64_t at = token * p.width + column;
      const Packet<T, kSlots> dz = grad_slots[at];
      sums.items[kSlots] += widen(dz.items[0]) * p.old_state[at];
      sums.items[kSlots + 1] += widen(dz.items[1]) * p.old_state[at];
      const float c = LstmCell::next_state(as_slots(p.slots[at]), p.old_state[at]);
      sums.items[kSlots + 2] += widen(dz.items[3]) * c;
    }
  });
  p.scratch.unit_sums[index] = sums;
}

// out[gate, unit, column] is the sum of in[part, unit, the gate's slot, column] over the parts.
struct Gradient {
  void* out;
  const float* in;
  int64_t parts, part_stride, unit_stride, columns;
  SlotMap map;
  int blocks;
};

struct Collection {
  DType dtype;
  int hidden;
  Gradient gradients[10];  // For each direction two weights, two biases and the peepholes.
};

__global__ void __launch_bounds__(kThreads) rnn_collect(const __grid_constant__ Collection p) {
  int which = 0, block = block_index();
  while (block >= p.gradients[which].blocks) block -= p.gradients[which++].blocks;
  const Gradient& g = p.gradients[which];
  const int64_t at = int64_t{block} * kThreads + thread_index(), row = at / g.columns;
  if (row >= g.map.gates * p.hidden) return;
  const int gate = int(row) / p.hidden, unit = int(row) % p.hidden;
  const float* in =
      g.in + unit * g.unit_stride + g.map.slot_of[gate] * g.columns + (at - row * g.columns);
  float total = 0;
#pragma unroll 8
  for (int64_t part = 0; part < g.parts; ++part) total += in[part * g.part_stride];
  store(g.out, at, p.dtype, total);
}

}  // namespace

void collect_gradients(const Pass& pass, const Stream& stream) {
  const Args& args = pass.args;
  Collection collection{pass.dtype, pass.hidden};
  int count = 0;
  int64_t blocks = 0;
  // `in` is [parts, D, H, unit_stride].
  const auto add = [&](void* out, int direction, const SlotMap& map, int64_t columns,
                       const float* in, int64_t parts, int64_t unit_stride) {
    if (!out) return;
    const int needed = ceil_div(map.gates * columns * pass.hidden, kThreads);
    collection.gradients[count++] = {out,         in + direction * pass.hidden * unit_stride,
                                     parts,       pass.width * unit_stride,
                                     unit_stride, columns,
                                     map,         needed};
    blocks += needed;
  };

  const std::vector<Value>& outs = args["grad_weights"].items;
  const int each = outs.size() / pass.directions;
  bool needs_unit_sums = false;
  const auto add_unit_sums = [&](void* out, int direction, const SlotMap& map) {
    add(out, direction, map, 1, pass.scratch.unit_sums->items, pass.token_runs(),
        sizeof(UnitSums) / sizeof(float));
    needs_unit_sums |= out != nullptr;
  };
  for (int d = 0; d < pass.directions; ++d) {
    add(outs[d * each], d, pass.input_slots, pass.input_size, pass.scratch.grad_w_ih, 1,
        kSlots * pass.input_size);
    add(outs[d * each + 1], d, pass.recurrent_slots, pass.hidden, pass.scratch.grad_w_hh, 1,
        kSlots * pass.hidden);
    if (each > 2) {
      add_unit_sums(outs[d * each + 2], d, pass.input_slots);
      add_unit_sums(outs[d * each + 3], d, pass.recurrent_slots);
    }
    if (pass.grads.peepholes) {
      constexpr SlotMap kPeepholes{3, {kSlots, kSlots + 1, kSlots + 2}};
      add_unit_sums(advanced(pass.grads.peepholes, d * 3 * pass.hidden, pass.dtype), d, kPeepholes);
    }
  }
  if (needs_unit_sums) {
    const Grid grid{ceil_div(int64_t{pass.token_runs()} * pass.width, kThreads), kThreads};
    launch(rnn_sum_units, stream, grid, pass);
  }
  launch(rnn_collect, stream, {blocks, kThreads}, collection);
}

}  // namespace fastrnn::rnn
