// The cells of common/cells on vectors of units, for the layers and the decoder alike.
//
// A token's row in the cache holds the cell's saved slots and then its state, each H wide.
#pragma once

#include "common/cells/gru.h"
#include "common/cells/lstm.h"
#include "common/cells/rnn.h"
#include "common/rnn_layout.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/math.h"

namespace fastrnn {

// Calls body(cell). Keep matmuls out of `body`, which is compiled for each cell.
template <class Body>
FASTRNN_INLINE auto visit_cell(CellKind kind, Body body) {
  switch (kind) {
    case CellKind::kGru:
      return body(GruCell{});
    case CellKind::kRnnTanh:
      return body(RnnCell<false>{});
    case CellKind::kRnnRelu:
      return body(RnnCell<true>{});
    default:
      return body(LstmCell{});
  }
}

// Whether a gate's input and recurrent terms must reach the cell apart, and not as their sum.
template <class Cell>
constexpr bool kKeepsTermsApart = Cell::kSlots > Cell::kGates;

// A cell's constants, for the code that all cells share.
struct CellShape {
  int gates, slots, cached_parts;
  bool has_cell_state, keeps_terms_apart;

  static CellShape of(CellKind kind) {
    return visit_cell(kind, []<class Cell>(Cell) {
      return CellShape{Cell::kGates, Cell::kSlots, Cell::kSavedSlots + 1, Cell::kHasCellState,
                       kKeepsTermsApart<Cell>};
    });
  }
};

struct VectorMath {
  static FASTRNN_INLINE Vec sigmoid(Vec x) { return fastrnn::sigmoid(x); }
  static FASTRNN_INLINE Vec tanh(Vec x) { return fastrnn::tanh(x); }
};

template <class Row>
FASTRNN_INLINE Vec load_or_zero(Row row, int64_t at, int64_t count) {
  return row ? load(row + at, count) : Vec{};
}

// The cells of a range of a layer's units. Each pointer that its methods take is to the first of
// those units, and `own` counts from there.
template <class Cell>
struct Cells {
  using Vectors = Slots<Vec, Cell::kSlots>;

  int64_t size, hidden;
  Elements peephole_rows = nullptr;  // [3, hidden], or null.

  // Advances one sequence's `state`. slots(own) gives a vector of units' slots. `last` receives
  // what `output` needs, in a pass of its own: in this one, the chain of dependent instructions
  // would be too long to overlap the next. Both hold whole vectors. `cache` may be null.
  template <class LoadSlots>
  FASTRNN_INLINE void advance(LoadSlots slots, float* state, float* last, float* cache) const {
    for (int64_t own = 0; own < size; own += kLanes) {
      Vectors z = slots(own);
      Vec carried = load(state + own);
      Cell::template advance<VectorMath>(z, carried, peepholes(own));
      store(state + own, carried);
      if constexpr (Cell::kHasCellState) store(last + own, z[Cell::kSlots - 1]);
      if (!cache) continue;
#pragma GCC unroll 4
      for (int slot = 0; slot < Cell::kSavedSlots; ++slot) {
        store(cache + slot * hidden + own, z[slot], size - own);
      }
      store(cache + Cell::kSavedSlots * hidden + own, carried, size - own);
    }
  }

  FASTRNN_INLINE Vec output(const float* state, const float* last, int64_t own) const {
    const Vec gate = Cell::kHasCellState ? load(last + own) : Vec{};
    return Cell::template output<VectorMath>(gate, load(state + own));
  }

  FASTRNN_INLINE Vec cached_state(const float* cache, int64_t own) const {
    return cached_part(cache, Cell::kSavedSlots, own);
  }

  FASTRNN_INLINE Vec cached_output(const float* cache, int64_t own) const {
    const Vec gate = Cell::kHasCellState ? cached_part(cache, Cell::kSlots - 1, own) : Vec{};
    return Cell::template output<VectorMath>(gate, cached_state(cache, own));
  }

  // The gradient of a cached token's slots. Turns `dstate` into the gradient of `old_state`.
  FASTRNN_INLINE Vectors differentiate(const float* cache, int64_t own, Vec old_state, Vec dh,
                                       Vec& dstate) const {
    Vectors saved{};
#pragma GCC unroll 4
    for (int slot = 0; slot < Cell::kSavedSlots; ++slot)
      saved[slot] = cached_part(cache, slot, own);
    return Cell::template differentiate<VectorMath>(saved, old_state, cached_state(cache, own), dh,
                                                    dstate, peepholes(own));
  }

  // The slots whose gate g is term(g), with nothing kept apart.
  template <class Term>
  static FASTRNN_INLINE Vectors slots_of(Term term) {
    Vectors z{};
#pragma GCC unroll 4
    for (int gate = 0; gate < Cell::kGates; ++gate) z[gate] = term(gate);
    return z;
  }

 private:
  FASTRNN_INLINE Vec cached_part(const float* cache, int part, int64_t own) const {
    return load(cache + part * hidden + own, size - own);
  }

  FASTRNN_INLINE Peepholes<Vec> peepholes(int64_t own) const {
    if (!Cell::kHasCellState || !peephole_rows) return {false, Vec{}, Vec{}, Vec{}};
    const Elements row = peephole_rows + own;
    const int64_t count = size - own;
    return {true, load(row, count), load(row + hidden, count), load(row + 2 * hidden, count)};
  }
};

}  // namespace fastrnn
