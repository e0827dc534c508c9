// How an LSTM layer is divided among threads.
//
// A task is one direction of one group of sequences. Tasks never wait for one another. A team runs
// a task: each member owns a range of hidden units, and they meet once a step. Teams of one, which
// need no barrier, win unless the batch is too small to hide the streaming of the weights.
#pragma once

#include "cpu/simd/vector.h"

namespace fastrnn {

struct LstmWork {
  int64_t batch, tokens, longest, input_size, hidden_size;
  int directions;
  bool backward;
  // A layer that does more in a step than an LSTM has larger values.
  int64_t state_size = hidden_size;  // A step multiplies by 4 * hidden_size * state_size weights.
  int meetings = 1;                  // Of a team, in a step.
  bool sums_by_group = true;         // Whether each group has its own gradients of the weights.
};

struct LstmPlan {
  int groups = 1, teams = 1, members = 1;

  int threads() const { return teams * members; }
};

// A rough count of cycles, good enough to rank plans.
inline double estimate_cycles(const LstmWork& work, const LstmPlan& plan) {
  constexpr double kCoreCacheBytes = 768 << 10, kCellCycles = 50, kForkCycles = 6000;
  const double vectors = ceil_div(ceil_div(work.hidden_size, kLanes), plan.members);
  // The busiest group has the longest sequence, and about its share of the others.
  const double mean = double(work.tokens) / std::max<int64_t>(work.batch, 1);
  const double fair = ceil_div(work.batch, plan.groups) * mean;
  const double tokens =
      std::max<double>(work.longest, fair + (plan.groups > 1) * (work.longest - mean) / 2);
  const double steps = work.longest;
  // A member's weights, in vectors. A core does two FMAs a cycle.
  const double input_weights = 4 * vectors * work.input_size;
  const double state_weights = 4 * vectors * work.state_size;
  const double weights = input_weights + state_weights;
  const double load_cycles =
      sizeof(Vec) / (state_weights * sizeof(Vec) < kCoreCacheBytes ? 64. : 24.);

  const double product = tokens * state_weights / 2, stream = steps * state_weights * load_cycles;
  double cycles = std::max(product, stream) + 0.25 * std::min(product, stream);
  cycles += tokens * (input_weights / 2 + vectors * kCellCycles) + 5 * weights;
  if (work.backward) cycles += tokens * weights / 2;
  if (work.backward && work.sums_by_group) cycles += (plan.groups > 1 ? 10 : 4) * weights;
  if (plan.members > 1) {
    const double lines_exchanged = tokens * work.hidden_size / 16 * (work.backward ? 5 : 1);
    cycles += work.meetings * (steps * (1600 + 30 * plan.members) + 15 * lines_exchanged);
  }
  const double rounds = ceil_div(work.directions * plan.groups, plan.teams);
  return rounds * cycles + (plan.threads() > 1 ? kForkCycles : 0);
}

inline LstmPlan plan_lstm(const LstmWork& work, int threads) {
  LstmPlan best;
  double least = estimate_cycles(work, best);
  const int most_members = std::min<int64_t>(threads, ceil_div(work.hidden_size, kLanes));
  for (int members = 1; members <= most_members; ++members) {
    const int teams = threads / members;
    for (int groups = 1; groups <= std::min<int64_t>(teams, work.batch); ++groups) {
      const LstmPlan plan{groups, std::min(teams, work.directions * groups), members};
      if (const double cycles = estimate_cycles(work, plan); cycles < least) {
        best = plan;
        least = cycles;
      }
    }
  }
  return best;
}

}  // namespace fastrnn
