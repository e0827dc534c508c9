// What the kernels of one pass of an LSTM layer share. lstm.cu says how a pass runs.
//
// A pass covers `span` steps from `first_step`. The steps that a sequence has among them get
// consecutive *positions*, in the order of time. Buffers with an entry for each *token* are indexed
// by position if the pass is `compact`, and by row of x otherwise.
#pragma once

#include "common/cells/lstm.h"
#include "common/rnn_layout.h"
#include "cuda/rnn/plan.h"
#include "cuda/runtime/device.cuh"

namespace fastrnn::lstm {

// One column of a tile. The last tile is filled up with sequences of index -1 and no steps.
struct alignas(16) Sequence {
  int index, steps, first_position;
};

// What a direction finds at a position: the row of x, and whether the state is reset before it.
struct Visit {
  static constexpr uint32_t kCut = 1u << 31, kNone = ~0u;
  uint32_t bits = kNone;

  FASTRNN_DEVICE bool real() const { return bits != kNone; }
  FASTRNN_DEVICE bool cut() const { return bits & kCut; }
  FASTRNN_DEVICE uint32_t row() const { return bits & ~kCut; }
};

// The powers of two that fit a sequence's masked h into float16: the state it starts from, which
// has no bound, and those that follow.
struct alignas(8) StateScales {
  float first, later;
};

// For one unit and a run of tokens, the gradients of its four biases and three peepholes.
using UnitSums = Packet<float, 8>;

struct Scratch {
  uint32_t* counters;            // One for each job of a group, kCounterStride apart.
  UnitSums* unit_sums;           // [token_runs, D, H], backward.
  Sequence* sequences;           // [tiles * kTile], longest first within each kSortWindow.
  Visit* visits;                 // [D, capacity].
  int* step_starts;              // [steps + 1]: the first row of each step of a packed input.
  char* panels;                  // [D, strips, chunks].
  float* row_scales;             // [D, strips * kStripRows], which undo those of the weights.
  StateScales* state_scales;     // [D, B], forward.
  float *carried_h, *carried_c;  // [D, B, H]: the state or its gradient, between launches.
  char* exchange;   // Each group's buffers, or the per-step kernel's [2, D, tiles, chunks].
  int* token_rows;  // If compact, the row of x for each direction and position, then their count.

  // For the large matmuls, or null where none needs them. A unit's four gates lie side by side.
  void* w_ih;                    // [D, H, 4, I]
  Packet<float, 4>* bias;        // [D, H]: both biases summed, forward.
  void* token_x;                 // [capacity, I]: the rows of x, or of its gradient, if compact.
  void* grad_gates;              // [tokens, D, H, 4]
  void* old_h;                   // [tokens, D, H]: the masked h that each step starts from.
  float *grad_w_ih, *grad_w_hh;  // [D, H, 4, I] and [D, H, 4, H].

  uintptr_t base;
  int64_t bytes;

  static constexpr int kCounterStride = 32;  // A cache line each.

  // Cuts one more buffer out of the memory at `base`, a cache line after the last.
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

// Tensors of type void have the element type `dtype`. Where two are named, the first is forward's.
struct Pass : RnnLayout {
  DType dtype = args["dtype"];
  bool backward = args["backward"];
  bool tf32 = args["tf32"];
  int planes = planes_for(dtype, tf32);
  Variant forced = args["variant"];
  int hidden = hidden_size, width = directions * hidden, tiles = ceil_div(batch, kTile);

  float* cache = args["cache"];  // The gates of all tokens, and then their c. Null for inference.
  int first_span = cache ? steps : inference_span();  // The longest, which sets the plan.
  int first_step = 0, span = first_span;
  bool compact = lengths || first_span < steps;
  int capacity = cache ? std::min(cached_tokens, rows)  // Of positions, and of tokens.
                 : first_span < steps ? std::min(rows, batch* first_span)
                                      : rows;

  const void* x = args["x"];  // [rows, x_width]
  int x_width = input_size ? input_size : kGates * width;
  void* grad_x = backward ? args["grad_x"] : Value{};
  const void* h0 = args["h0"];                    // [D, B, H], or null.
  const void* peepholes = args["peepholes"];      // [D, 3, H], or null.
  const void* state_mask = args["state_mask"];    // [D, B, H], or null.
  const void* first_h = backward ? nullptr : h0;  // h0 or grad_hn, or null.
  const void* first_c = backward ? Value{} : args["c0"];
  void* last_h = backward ? args["grad_h0"] : Value{};  // hn or grad_h0, or null.
  void* last_c = backward ? args["grad_c0"] : Value{};
  void *each_h = nullptr, *each_c = nullptr;  // [rows, D, H]: out or grad_out, or null.

  // [tokens, D, H] each. Forward turns the input's share of the pre-activations into the gates,
  // and keeps the c that each step starts from, unless `old_c` is null.
  Packet<float, 4>* gates = reinterpret_cast<Packet<float, 4>*>(cache);
  float* old_c = cache ? cache + int64_t{kGates} * capacity * width : nullptr;

  Matrix matrix = Matrix::of(hidden, backward);
  Plan plan{};
  Scratch scratch{};

  // Inference gives its gates and gathered inputs `inference_bytes`, or one step's worth.
  int inference_span() const {
    const int64_t room = args["inference_bytes"], gate_bytes = sizeof *gates * width;
    const int64_t most = room / (gate_bytes + input_size * element_bytes(dtype));
    if (rows <= (lengths ? most : room / gate_bytes)) return steps;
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
    return {hidden, directions, planes, batch, first_span, backward, forced, args["layout"]};
  }
};

// lstm_prepare.cu
void prepare(const Pass& pass, const Stream& stream);

// lstm_matmuls.cu. The span has at most `bound` tokens.
void project_inputs(const Pass& pass, int bound, const Stream& stream);
void differentiate_matmuls(const Pass& pass, const Stream& stream);
// gradient [directions * 4H, columns] = dz^T inputs, from `direction` on.
void differentiate_weights(const Pass& pass, int direction, int directions, Operand inputs,
                           int64_t columns, float* gradient, int64_t stride, const Stream& stream);

// lstm_gradients.cu
void collect_gradients(const Pass& pass, void* grad_peepholes, const Stream& stream);

// lstm_step.cu
void run_steps(const Pass& pass, const Stream& stream);

// lstm_team_forward.cu and lstm_team_backward.cu
struct TeamPass : Pass {
  int first_job;
  int inbox_bytes = plan.team.inbox_bytes(backward);
  int64_t group_bytes = plan.team.group_bytes(backward);
};
using TeamKernel = void (*)(TeamPass);
TeamKernel forward_kernel(const Team& team);
TeamKernel backward_kernel(const Team& team);

// Whether row `index` of `count` may run from `begin` to `end`, of `total` tokens.
FASTRNN_DEVICE bool offsets_are_sound(int64_t begin, int64_t end, int64_t index, int64_t count,
                                      int64_t total) {
  return 0 <= begin && begin <= end && end <= total && (index > 0 || begin == 0) &&
         (index + 1 < count || end == total);
}

FASTRNN_DEVICE Gates<float> as_gates(Packet<float, 4> packet) {
  return bit_cast<Gates<float>>(packet);
}

// The element type is a run-time value, which keeps the kernels few. The hot loops branch on it
// once for all their loads or stores: `body` gets a value of the type.
template <class Body>
FASTRNN_DEVICE void with_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) {
    body(float{});
  } else if (dtype == DType::kBFloat16) {
    body(BFloat16{});
  } else {
    body(Float16{});
  }
}

// A load and its conversion are separate, so that a prefetch does not wait for memory.
FASTRNN_DEVICE uint32_t load_bits(const void* tensor, int64_t index, DType dtype) {
  return dtype == DType::kFloat32 ? static_cast<const uint32_t*>(tensor)[index]
                                  : static_cast<const uint16_t*>(tensor)[index];
}

FASTRNN_DEVICE float widen_bits(uint32_t bits, DType dtype) {
  return dtype == DType::kFloat16 ? widen(Float16{uint16_t(bits)})
                                  : bit_cast<float>(bits << (dtype == DType::kFloat32 ? 0 : 16));
}

FASTRNN_DEVICE float load(const void* tensor, int64_t index, DType dtype, float absent = 0) {
  return tensor ? widen_bits(load_bits(tensor, index, dtype), dtype) : absent;
}

// Stores packet `index` of a tensor of T, if it is `wanted`.
template <class T, class... Floats>
FASTRNN_DEVICE void store_as(bool wanted, void* tensor, int64_t index, Floats... values) {
  using Item = Packet<T, sizeof...(values)>;
  store_if(wanted, static_cast<Item*>(tensor) + index, Item{narrow<T>(values)...});
}

// Does nothing if the tensor is null.
FASTRNN_DEVICE void store(void* tensor, int64_t index, DType dtype, float value) {
  if (tensor) with_type(dtype, [&]<class T>(T) { store_as<T>(true, tensor, index, value); });
}

}  // namespace fastrnn::lstm
