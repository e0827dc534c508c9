// What the kernels of one pass of a recurrent layer share. layer.cu says how a pass runs.
//
// A pass covers `span` steps from `first_step`. The steps that a sequence has among them get
// consecutive *positions*, in the order of time. Buffers with an entry for each *token* are indexed
// by position if the pass is `compact`, and by row of x otherwise. A unit's *state* is its float32
// c, or for a cell without one its h.
#pragma once

#include "cuda/rnn/elements.cuh"
#include "cuda/rnn/plan.h"

namespace fastrnn::rnn {

// One column of a tile. The last tile is filled up with sequences of index -1 and no steps.
struct alignas(16) Sequence {
  int index, steps, first_position;
};

// What a direction finds at a position: the row of x, and whether the state is reset before it.
struct Visit {
  static constexpr uint32_t kReset = 1u << 31, kNone = ~0u;
  uint32_t bits = kNone;

  FASTRNN_DEVICE bool real() const { return bits != kNone; }
  FASTRNN_DEVICE bool reset() const { return int32_t(bits) < int32_t(kNone); }
  FASTRNN_DEVICE uint32_t row() const { return bits & ~kReset; }
};

// The powers of two that fit a sequence's masked h into float16. The h that it starts from has no
// bound. An LSTM's is then within 1. A GRU's stays within max(1, |h0|) up to its first reset.
struct alignas(16) StateScales {
  float first, bounded;
  int last_large;  // The last step that needs `first`.

  // For the h that `step` multiplies.
  FASTRNN_DEVICE float at(int step) const { return step <= last_large ? first : bounded; }
};

// For one unit and a run of tokens, the gradients of its four slots and three peepholes.
using UnitSums = Packet<float, 8>;

struct Scratch {
  char* workspace;                   // cuBLAS's. It comes first, for its alignment.
  uint32_t* counters;                // One for each job of a group, kCounterStride apart.
  UnitSums* unit_sums;               // [token_runs, D, H], backward.
  Sequence* sequences;               // [tiles * kTile], longest first within each kSortWindow.
  Visit* visits;                     // [D, capacity].
  int* step_starts;                  // [steps + 1]: the first row of each step of a packed input.
  char* panels;                      // [D, M tiles, K tiles].
  float* row_scales;                 // [D, M tiles * kMTile], which undo those of the weights.
  StateScales* state_scales;         // [D, B], forward.
  float *carried_h, *carried_state;  // [D, B, H]: these or their gradients, between launches.
  char* exchange;   // Each group's buffers, or the per-step kernel's [2, D, tiles, K tiles].
  int* token_rows;  // If compact, the row of x for each direction and position, then their count.

  // For the large matmuls, or null where none needs them. A unit's four slots lie side by side.
  void* w_ih;                    // [D, H, 4, I]
  Packet<float, kSlots>* bias;   // [D, H]: both biases summed, forward.
  void* token_x;                 // [capacity, I]: the rows of x, or of its gradient, if compact.
  void* grad_slots;              // [tokens, D, H, 4]
  void* old_h;                   // [tokens, D, H]: the masked h that each step starts from.
  float *grad_w_ih, *grad_w_hh;  // [D, H, 4, I] and [D, H, 4, H].

  uintptr_t base;
  int64_t bytes;

  static constexpr int kCounterStride = 32;  // A cache line each.

  // Takes one more buffer from the memory at `base`, a cache line after the last.
  template <class T>
  void take(T*& pointer, int64_t count) {
    pointer = reinterpret_cast<T*>(base + bytes);
    note_buffer(pointer, count * sizeof(T));
    bytes += round_up(count * sizeof(T), 128) + 128;
  }

  void take(void*& pointer, int64_t count, DType dtype) {
    char* start;
    take(start, count * element_bytes(dtype));
    pointer = start;
  }
};

// What a forward pass writes. Any but `out` may be null, and backward all are.
struct Results {
  void *out, *cells;  // [rows, D, H]
  void *hn, *cn;      // [D, B, H]
};

// The gradients that a backward pass reads and writes. Any may be null, and forward all are.
struct Gradients {
  const void *out, *cells, *hn, *cn;
  void *x, *h0, *c0, *peepholes;
};

// Tensors of type void have the element type `dtype`.
struct Pass : RnnLayout {
  CellKind cell;
  Results results;
  Gradients grads;

  SlotMap input_slots = SlotMap::of(cell, false), recurrent_slots = SlotMap::of(cell, true);
  bool has_cell_state = with_cell(cell, []<class Cell>(Cell) { return Cell::kHasCellState; });
  DType dtype = args["dtype"];
  bool backward = args["backward"];
  bool tf32 = args["tf32"];
  int halves = halves_for(dtype, tf32);
  Variant forced = args["variant"];
  int hidden = hidden_size, width = directions * hidden, tiles = ceil_div(batch, kTile);

  // The slots of all tokens, and then their old states. Null for inference.
  float* cache = args["cache"];
  int first_span = cache ? steps : inference_span();  // The longest, which sets the plan.
  int first_step = 0, span = first_span;
  bool compact = lengths || first_span < steps;
  int capacity = cache ? std::min(cached_tokens, rows)  // Of positions, and of tokens.
                 : first_span < steps ? std::min(rows, batch* first_span)
                                      : rows;

  const void* x = args["x"];  // [rows, x_width]
  int x_width = input_size ? input_size : input_slots.gates * width;
  const void* h0 = args["h0"];  // [D, B, H], or null.
  const void* c0 = args["c0"];
  const void* peepholes = args["peepholes"];    // [D, 3, H], or null.
  const void* state_mask = args["state_mask"];  // [D, B, H], or null.

  // [tokens, D, H] each. Forward turns the slots from the input's terms into what the cell saves,
  // and keeps the state that each step starts from, unless `old_state` is null.
  Packet<float, kSlots>* slots = reinterpret_cast<Packet<float, kSlots>*>(cache);
  float* old_state = cache ? cache + int64_t{kSlots} * capacity * width : nullptr;

  Matrix matrix = Matrix::of(hidden, backward);
  Plan plan{};
  Scratch scratch{};

  // Inference gives its slots and gathered inputs `inference_bytes`, or one step's worth.
  int inference_span() const {
    const int64_t room = args["inference_bytes"], slot_bytes = sizeof *slots * width;
    const int64_t most = room / (slot_bytes + input_size * element_bytes(dtype));
    if (rows <= (lengths ? most : room / slot_bytes)) return steps;
    return std::min(steps, std::max<int64_t>(1, most / batch));
  }

  FASTRNN_INLINE int* token_count() const {
    return scratch.token_rows + int64_t{directions} * capacity;
  }

  // Sums over the tokens have two stages of about equal length.
  FASTRNN_INLINE static int runs_for(int tokens) { return fminf(fmaxf(sqrtf(tokens), 1), 512); }
  FASTRNN_INLINE int token_runs() const { return runs_for(capacity); }

  FASTRNN_INLINE int64_t counter_count() const {
    return plan.variant == Variant::kGroup ? int64_t{tiles} * directions : 0;
  }

  // Lays out the buffers that do not depend on the plan.
  void take_common_scratch();

  // All spans of a layer must come to one plan, because they share the scratch memory.
  Problem problem() const {
    return {hidden, directions, halves, batch, first_span, backward, forced, args["layout"]};
  }
};

// prepare.cu
void prepare(const Pass& pass, const Stream& stream);

// matmuls.cu. The span has at most `bound` tokens.
void project_inputs(const Pass& pass, int bound, const Stream& stream);
void differentiate_matmuls(const Pass& pass, const Stream& stream);
// gradient [directions * 4H, columns] = dz^T inputs, from `direction` on.
void differentiate_weights(const Pass& pass, int direction, int directions, Operand inputs,
                           int64_t columns, float* gradient, int64_t stride, const Stream& stream);

// gradients.cu
void collect_gradients(const Pass& pass, const Stream& stream);

// step.cu
void run_steps(const Pass& pass, const Stream& stream);

// team_forward.cu and team_backward.cu
struct TeamPass : Pass {
  int first_job;
  int inbox_bytes = plan.team.inbox_bytes(backward);
  int64_t group_bytes = plan.team.group_bytes(backward);
};
using TeamKernel = void (*)(TeamPass);
TeamKernel forward_kernel(const Team& team);
TeamKernel backward_kernel(const Team& team);

// Whether row `index` of `count` may run from `begin` to `end`, of `total` tokens.
FASTRNN_DEVICE bool offsets_are_valid(int64_t begin, int64_t end, int64_t index, int64_t count,
                                      int64_t total) {
  return 0 <= begin && begin <= end && end <= total && (index > 0 || begin == 0) &&
         (index + 1 < count || end == total);
}

FASTRNN_DEVICE Slots<float, kSlots> as_slots(Packet<float, kSlots> packet) {
  return bit_cast<Slots<float, kSlots>>(packet);
}

}  // namespace fastrnn::rnn
