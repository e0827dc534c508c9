// Where a range of units has its gates' terms, in a row that a matmul by a recurrent weight wrote.
#pragma once

#include "common/weight_format.h"
#include "cpu/rnn/team.h"

namespace fastrnn {

// Usually one gate's units follow another's. A frozen weight gives a strip of each gate in turn.
struct GateTerms {
  int gates;
  Range units;
  bool frozen;

  // Of the vector that starts at unit `own` of the range.
  FASTRNN_INLINE int64_t column(int gate, int64_t own) const {
    if (!frozen) return gate * units.size() + own;
    return (own & -kStrip) * gates + gate * kStrip + (kLanes < kStrip ? own & (kStrip - 1) : 0);
  }

  // The columns of a frozen weight that give them.
  Range packed_columns() const {
    const int64_t size = gates == 1 ? units.size() : gates * round_up(units.size(), kStrip);
    return {gates * units.begin, gates * units.begin + size};
  }

  // Writes the sum of two [gates * hidden] biases, either of which may be null, as such a row.
  void add_biases(Elements first, Elements second, int64_t hidden, float* to) const {
    if (!frozen) return fastrnn::add_biases(first, second, gates, hidden, units, to);
    for (int gate = 0; gate < gates; ++gate) {
      for (int64_t own = 0; own < round_up(units.size(), kStrip); own += kLanes) {
        const int64_t at = gate * hidden + units.begin + own;
        const int64_t count = std::max<int64_t>(units.size() - own, 0);
        store(to + column(gate, own),
              load_or_zero(first, at, count) + load_or_zero(second, at, count));
      }
    }
  }
};

}  // namespace fastrnn
