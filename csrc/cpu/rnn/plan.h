// How a recurrent layer is divided among threads.
//
// A task is one direction of one group of sequences. Tasks never synchronise. A team runs
// a task: each member owns a range of hidden units, and they synchronise once a step. Teams of one,
// which need no barrier, win unless the batch is too small to hide the streaming of the weights.
#pragma once

#include "cpu/simd/vector.h"

namespace fastrnn {

struct RnnWork {
  int64_t batch, tokens, longest, input_size, hidden_size;
  int directions;
  bool backward;
  int gates = 4;
  int64_t step_weights = gates * hidden_size;  // That a step multiplies by, for each unit.
  int barriers = 1;                            // Of a team, in a step.
  bool sums_by_group = true;  // Whether each group has its own gradients of the weights.
  int frozen_entries = 0;     // For weights that are already packed: how many fill 32 bits.
};

struct RnnPlan {
  int groups = 1, teams = 1, members = 1;

  int threads() const { return teams * members; }
};

constexpr double kForkCycles = 6000;

// A rough count of cycles, good enough to compare plans.
inline double estimate_cycles(const RnnWork& work, const RnnPlan& plan) {
  constexpr double kCoreCacheBytes = 768 << 10, kGateCycles = 12.5;
  const double vectors = ceil_div(ceil_div(work.hidden_size, kLanes), plan.members);
  // The busiest group has the longest sequence, and about its part of the others.
  const double mean = double(work.tokens) / std::max<int64_t>(work.batch, 1);
  const double fair = ceil_div(work.batch, plan.groups) * mean;
  const double tokens =
      std::max<double>(work.longest, fair + (plan.groups > 1) * (work.longest - mean) / 2);
  const double steps = work.longest;
  // A member's weights, in vectors. A core does two FMAs a cycle.
  const double entries = std::max(work.frozen_entries, 1);
  const double input_weights = work.gates * vectors * work.input_size / entries;
  const double state_weights = vectors * work.step_weights / entries;
  const double weights = input_weights + state_weights;
  const double load_cycles =
      sizeof(Vec) / (state_weights * sizeof(Vec) < kCoreCacheBytes ? 64. : 24.);

  const double matmul = tokens * state_weights / 2, stream = steps * state_weights * load_cycles;
  double cycles = std::max(matmul, stream) + 0.25 * std::min(matmul, stream);
  cycles += tokens * (input_weights / 2 + vectors * work.gates * kGateCycles);
  cycles += (steps > 1 && !work.frozen_entries ? 5 : 2) * weights;  // To pack them, or only read.
  if (work.backward) cycles += tokens * weights / 2;
  if (work.backward && work.sums_by_group) cycles += (plan.groups > 1 ? 10 : 4) * weights;
  if (plan.members > 1) {
    const double lines_exchanged =
        tokens * work.hidden_size / 16 * (work.backward ? work.gates + 1 : 1);
    cycles += work.barriers * (steps * (1600 + 30 * plan.members) + 15 * lines_exchanged);
  }
  const double rounds = ceil_div(work.directions * plan.groups, plan.teams);
  return rounds * cycles + (plan.threads() > 1 ? kForkCycles : 0);
}

// Members own whole multiples of `unit_group` units.
inline RnnPlan plan_rnn(const RnnWork& work, int threads, int unit_group = kLanes) {
  RnnPlan best;
  if (threads <= 1) return best;
  double least = estimate_cycles(work, best);
  if (least < kForkCycles) return best;
  const int most_members = std::min<int64_t>(threads, ceil_div(work.hidden_size, unit_group));
  for (int members = 1; members <= most_members; ++members) {
    const int teams = threads / members;
    for (int groups = 1; groups <= std::min<int64_t>(teams, work.batch); ++groups) {
      const RnnPlan plan{groups, std::min(teams, work.directions * groups), members};
      if (const double cycles = estimate_cycles(work, plan); cycles < least) {
        best = plan;
        least = cycles;
      }
    }
  }
  return best;
}

// The same, unless a test has forced a plan on this thread that `threads` can run.
RnnPlan choose_plan(const RnnWork& work, int threads, int unit_group);

}  // namespace fastrnn
