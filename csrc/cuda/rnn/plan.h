// Chooses the kernel for one pass of one layer, from the shape and the device's limits alone.
//
// Of the teams that fit, and the per-step kernel, it takes the one with the lowest estimate of
// cycles. The constants are estimates for an H100; docs/design/gpu.md derives them.
#pragma once

#include <cmath>
#include <stdexcept>

#include "cuda/rnn/tiles.h"

namespace fastrnn::rnn {

// One launch of a per-step kernel. Each unit group of its cells has `unit_group_rows` rows of the
// matrix.
struct StepWork {
  Matrix matrix;
  int unit_group_rows, directions, halves;
  int64_t tiles;
  bool backward;

  Grid grid(Arrangement shape) const {
    return {directions * ceil_div(matrix.m_tiles, shape.m_tiles()) * ceil_div(tiles, shape.tiles()),
            Arrangement::kWarps * kWarpSize, shape.shared_bytes(halves)};
  }
};

// How many `mma` give one matmul of operands with this many halves.
constexpr int mma_count(int halves) { return halves == 1 ? 1 : 3; }

struct Problem {
  int hidden, directions, halves;
  int64_t batch, steps;
  bool backward;
  Variant forced;
  // Unless 0: a block's warps times its tiles, or the number of an arrangement, from 1.
  int forced_layout;

  int64_t tiles() const { return ceil_div(batch, kTile); }
  int64_t jobs(const Team& team) const { return ceil_div(tiles(), team.tiles) * directions; }

  StepWork step() const {
    const Matrix matrix = Matrix::of(hidden, backward);
    const Matrix launched{matrix.launched_m_tiles(backward), matrix.k_tiles};
    return {launched, backward ? kUnitGroup : 2 * kMTile, directions, halves, tiles(), backward};
  }
};

struct Plan {
  Variant variant;
  Team team;                // Unless the variant is kStep.
  int64_t teams;            // In one launch.
  Arrangement arrangement;  // Always: a group may be refused at its launch.
};

// From the widest block tile to the one that splits K most.
constexpr Arrangement kArrangements[] = {{4, 2, 1}, {2, 2, 2}, {2, 1, 4}, {1, 1, 8}};

namespace cycles {

constexpr double kLaunch = 5000;           // Between two dependent kernels, with their ramps.
constexpr double kCells = 300;             // The chain of dependent arithmetic in one step.
constexpr double kPanel = 3.3;             // An SM's time for two `mma`.
constexpr double kSharedByte = 1.0 / 128;  // Into registers.
constexpr double kGlobalByte = 1.0 / 32;   // Into one SM, from L2.
constexpr double kPeerByte = 1.0 / 12;     // From the others of a cluster, when all send.

// An SM's time for one warp's cells: a quarter of their instructions.
constexpr double unit_group(bool backward) { return backward ? 100 : 60; }

constexpr double exchange(Variant variant) {
  return variant == Variant::kBlock ? 50 : variant == Variant::kCluster ? 400 : 1800;
}

}  // namespace cycles

inline double launch_cycles(const StepWork& work, const DeviceLimits& limits, Arrangement shape) {
  const int64_t tiles = std::min<int64_t>(shape.tiles(), work.tiles);
  const int64_t stages = ceil_div(work.matrix.k_tiles, shape.k_splits);
  const double bytes = shape.k_splits * (shape.m_tiles() * panel_bytes(work.halves) +
                                         tiles * k_tile_bytes(work.halves));
  const int panels = Arrangement::kWarps * Arrangement::kMTiles * Arrangement::kTiles;
  const double stage =
      std::max(bytes * cycles::kGlobalByte, panels * mma_count(work.halves) * cycles::kPanel);
  const int64_t unit_groups = tiles * shape.m_tiles() * kMTile / work.unit_group_rows;
  const double cells = cycles::kCells + unit_groups * cycles::unit_group(work.backward);
  const int64_t waves = ceil_div(work.grid(shape).blocks, limits.multiprocessors);
  return cycles::kLaunch + waves * (stages * stage + cells);
}

// The first, which takes the least shared memory, fits every GPU.
inline Arrangement choose_arrangement(const StepWork& work, const DeviceLimits& limits) {
  return std::ranges::min(kArrangements, {}, [&](Arrangement shape) -> double {
    const bool fits = shape.shared_bytes(work.halves) <= limits.shared_bytes;
    return fits ? launch_cycles(work, limits, shape) : INFINITY;
  });
}

inline double team_cycles(const Problem& problem, const DeviceLimits& limits, Team team,
                          int resident) {
  const int64_t together = std::min<int64_t>(resident, problem.jobs(team));
  const int64_t neighbours = ceil_div(together * team.blocks, limits.multiprocessors);
  const int spilled = team.warps * team.spilled_panels(problem.backward);
  const int panels = team.warps * team.held_panels(problem.backward) + spilled;
  const int64_t bytes = panel_bytes(team.halves);
  const double matmul = std::max(team.tiles * panels * mma_count(problem.halves) * cycles::kPanel,
                                 spilled * bytes * cycles::kSharedByte);
  const int64_t received = team.blocks > 1 ? team.inbox_bytes(problem.backward) : 0;
  const double step =
      cycles::kCells + cycles::exchange(team.variant) +
      received * (team.variant == Variant::kCluster ? cycles::kPeerByte : cycles::kGlobalByte) +
      neighbours * (matmul + team.warps * cycles::unit_group(problem.backward));
  const double loading = neighbours * panels * bytes * cycles::kGlobalByte;
  return cycles::kLaunch +
         ceil_div(problem.jobs(team), resident) * (loading + problem.steps * step);
}

// `resident(team)` says how many such teams the device can hold at once, which may be none.
template <class Resident>
Plan choose_plan(const Problem& problem, const DeviceLimits& limits, Resident resident) {
  const auto allowed = [&](Variant variant) {
    return problem.forced == Variant::kAny || problem.forced == variant;
  };
  Plan best{Variant::kStep, {}, 0, choose_arrangement(problem.step(), limits)};
  if (problem.forced == Variant::kStep && problem.forced_layout) {
    best.arrangement = kArrangements[(problem.forced_layout - 1) % std::size(kArrangements)];
  }
  double fewest = (problem.steps + 1) * launch_cycles(problem.step(), limits, best.arrangement);
  if (!allowed(Variant::kStep) ||
      best.arrangement.shared_bytes(problem.halves) > limits.shared_bytes)
    fewest = INFINITY;

  const auto consider = [&](const Team& team) {
    if (!allowed(team.variant) || team.shared_bytes(problem.backward) > limits.shared_bytes) return;
    if (problem.forced_layout && problem.forced_layout != team.warps * team.tiles) return;
    const int count = resident(team);
    const double estimate = count ? team_cycles(problem, limits, team, count) : INFINITY;
    if (estimate >= fewest) return;
    // The hardware queues blocks and clusters. Groups must all be resident, so more of them take
    // more launches.
    const int64_t teams = team.variant == Variant::kGroup
                              ? std::min<int64_t>(count, problem.jobs(team))
                              : problem.jobs(team);
    best = {team.variant, team, teams, best.arrangement};
    fewest = estimate;
  };
  const int unit_groups = ceil_div(problem.hidden, kUnitGroup), halves = problem.halves;
  if (unit_groups <= 16 / halves)
    consider({Variant::kBlock, halves, int(round_up(unit_groups, 2)), 1});
  for (int warps = 4; warps <= 8 / halves; warps *= 2) {
    const int blocks = std::max<int>(2, ceil_div(unit_groups, warps));
    if (limits.clusters && blocks <= kLargestCluster)
      consider({Variant::kCluster, halves, warps, blocks});
    if (blocks <= limits.multiprocessors) consider({Variant::kGroup, halves, warps, blocks});
  }
  if (const int blocks = std::max<int>(2, ceil_div(unit_groups, kUnitGroupsPerKTile));
      halves == 1 && blocks <= limits.multiprocessors) {
    consider({Variant::kGroup, halves, 2 * kUnitGroupsPerKTile, blocks, 2});
  }
  if (fewest == INFINITY) {
    throw std::invalid_argument(
        "FASTRNN_LSTM_VARIANT names a variant that cannot run hidden size " +
        std::to_string(problem.hidden) + " at this precision on this device");
  }
  return best;
}

}  // namespace fastrnn::rnn
