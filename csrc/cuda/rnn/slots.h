// The cells that the GPU runs, and how their gates fill a unit's four slots (common/cells/cell.h).
//
// The engine sees only slots. A GRU's weights get a row of zeros in the slot that they do not
// reach: w_ih in the last, and w_hh in the third.
#pragma once

#include "common/cells/gru.h"
#include "common/cells/lstm.h"
#include "common/rnn_layout.h"

namespace fastrnn::rnn {

constexpr int kSlots = 4;

inline CellKind supported_cell(CellKind kind) {
  if (kind == CellKind::kLstm || kind == CellKind::kGru) return kind;
  throw std::invalid_argument("fastrnn: the GPU kernels run only LSTM and GRU cells");
}

// Like the element type, the cell is a run-time value, which keeps the kernels few. They branch on
// it once in a step: `body` gets a value of the cell's type.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
FASTRNN_INLINE auto with_cell(CellKind kind, Body body) {
  static_assert(LstmCell::kSlots == kSlots && GruCell::kSlots == kSlots);
  if (kind == CellKind::kGru) return body(GruCell{});
  return body(LstmCell{});
}

// Which slot each gate's rows of a weight or a bias go to.
struct SlotMap {
  int gates = 0;
  int8_t slot_of[kSlots] = {};
  int8_t gate_in[kSlots] = {-1, -1, -1, -1};  // -1 if no gate goes there.

  template <class Cell>
  FASTRNN_INLINE static constexpr SlotMap of(bool recurrent) {
    SlotMap map{Cell::kGates};
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      map.slot_of[gate] = recurrent ? Cell::recurrent_slot(gate) : gate;
      map.gate_in[map.slot_of[gate]] = gate;
    }
    return map;
  }

  static SlotMap of(CellKind kind, bool recurrent) {
    return with_cell(kind, [&]<class Cell>(Cell) { return of<Cell>(recurrent); });
  }
};

template <class Cell>
FASTRNN_INLINE constexpr bool has_recurrent_term(int slot) {
  for (int gate = 0; gate < Cell::kGates; ++gate) {
    if (Cell::recurrent_slot(gate) == slot) return true;
  }
  return false;
}

}  // namespace fastrnn::rnn
