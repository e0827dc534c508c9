// The persistent forward kernel: a team takes its sequences through all their steps.
//
// Each warp keeps the two M tiles of its unit group, over all of K, and its cells' state. In a
// step it receives all of h, multiplies, computes its cells, and broadcasts its 8 units of the new
// h.
#include "cuda/rnn/forward_cells.cuh"
#include "cuda/rnn/team.cuh"

namespace fastrnn::rnn {
namespace {

// Panel 2 * k + s is K tile k of the unit group's M tile s.
template <int kHalves, int kHeld>
FASTRNN_DEVICE void multiply(float (&sums)[2][4], const ResidentWeights<kHalves, kHeld>& weights,
                             const KTile<kHalves>* h, int k_tiles) {
  // Odd K tiles have sums of their own, which shortens the chain of dependent `mma`. Strict
  // float32 has no such chain.
  float odd[2][4] = {};
#pragma unroll
  for (int k_tile = 0; k_tile < kHeld / 2; ++k_tile) {
    const auto columns = Columns<kHalves>::of(h[k_tile]);
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      add_matmul(kHalves == 1 && k_tile % 2 ? odd[s] : sums[s], weights.held(2 * k_tile + s),
                 columns);
    }
  }
#pragma unroll(4 / kHalves)
  for (int k_tile = kHeld / 2; k_tile < k_tiles; ++k_tile) {
    const auto columns = Columns<kHalves>::of(h[k_tile]);
#pragma unroll
    for (int s = 0; s < 2; ++s) add_matmul(sums[s], weights.spilled(2 * k_tile + s), columns);
  }
  if constexpr (kHalves == 1) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] += odd[i / 4][i % 4];
  }
}

// For two tiles. Warps w and w + 4 have the same unit group, and take its even and its odd K tiles.
// Each then hands the other its sums for the other's tile.
template <int kHeld>
FASTRNN_DEVICE void multiply_pair(float (&sums)[2][4], const ResidentWeights<1, kHeld>& weights,
                                  const KTile<1>* h, int k_tiles, Sums* swap) {
  const int mine = warp() / kUnitGroupsPerKTile;
  Packet<float, 4> theirs[2] = {};
  const auto add_k_tile = [&](int k_tile, auto panel) {
    const KTile<1>* both = h + 2 * (2 * k_tile + mine);
    const auto own = Columns<1>::of(both[mine]), other = Columns<1>::of(both[1 - mine]);
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      const Weights<1> m_tile = panel(2 * k_tile + s);
      add_matmul(sums[s], m_tile, own);
      add_matmul(theirs[s].items, m_tile, other);
    }
  };
#pragma unroll
  for (int k_tile = 0; k_tile < kHeld / 2; ++k_tile)
    add_k_tile(k_tile, [&](int i) { return weights.held(i); });
#pragma unroll 2
  for (int k_tile = kHeld / 2; k_tile < k_tiles; ++k_tile)
    add_k_tile(k_tile, [&](int i) { return weights.spilled(i); });
#pragma unroll
  for (int s = 0; s < 2; ++s) swap[2 * warp() + s].lanes[lane()] = theirs[s];
  sync_block();
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    const Packet<float, 4> part = swap[2 * (warp() ^ kUnitGroupsPerKTile) + s].lanes[lane()];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[s][i] += part.items[i];
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSM)
    rnn_team_forward(const __grid_constant__ TeamPass p) {
  constexpr int kHalves = Shape::kHalves, kHeld = Shape::kHeld, kTiles = Shape::kTiles;
  constexpr bool kFar = !Shape::kAlone;  // An exchange between blocks empties L1.
  const Team team{Shape::kVariant, kHalves, kTiles > 1 ? Shape::kWarps : p.plan.team.warps,
                  Shape::kAlone ? 1 : p.plan.team.blocks, kTiles};
  const int index = block_index() / team.blocks, rank = block_index() % team.blocks;
  const Job job(p, team, index, rank);
  if (job.steps == 0) return;
  // Each warp of the team has a place in h: a unit group of a tile.
  const int place = rank * team.warps + warp(), places = team.blocks * team.warps;
  const int k_tiles = Shape::kAlone ? Shape::kLonePanels / 2 : team.warp_k_tiles();

  // The matmul runs over all held panels, so the h beyond the team's places must be zero.
  typename Shape::Exchange exchange(p, index, rank);
  exchange.for_each_inbox([&](char* inbox) {
    for (int i = places + warp(); i < k_tiles * kTiles * kTiles * kUnitGroupsPerKTile;
         i += team.warps) {
      write_unit_group(reinterpret_cast<KTile<kHalves>*>(inbox), i, {0, 0});
    }
  });
  exchange.open();

  const ResidentWeights<kHalves, kHeld> weights(
      p, job.direction, exchange.spare_memory() + team.swap_bytes(), 2 * k_tiles - kHeld,
      [&](int i) {
        if (kTiles == 1) return PanelIndex{2 * place + i % 2, i / 2};
        const int unit_group = rank * kUnitGroupsPerKTile + warp() % kUnitGroupsPerKTile;
        return PanelIndex{2 * unit_group + i % 2, i / 2 * 2 + warp() / kUnitGroupsPerKTile};
      });
  ForwardCells<kHalves> cells(p, {p, job.direction, job.tile, 0}, job.unit_group);
  exchange.broadcast(place, cells.first_operand(p));
  exchange.close();
#pragma unroll 1
  for (int remaining = job.steps; remaining > 0; --remaining) {
    float sums[2][4] = {};
    const KTile<kHalves>* h = exchange.template receive_k_tiles<kHalves>(places);
    if constexpr (kTiles == 1) {
      multiply(sums, weights, h, k_tiles);
    } else {
      multiply_pair(sums, weights, h, k_tiles, reinterpret_cast<Sums*>(exchange.spare_memory()));
    }
    cells.compute(p, sums);
    // A group's signal would wait for the loads, and its exchange is long enough to hide them.
    if (Shape::kVariant != Variant::kGroup) cells.template fetch<kFar>(p);
    if (remaining > 1) {
      exchange.broadcast(place, cells.operand());
      exchange.close();
    }
    if (Shape::kVariant == Variant::kGroup) cells.template fetch<kFar>(p);
    cells.record(p);  // While h travels.
    cells.template advance<kFar>(p);
  }
  cells.finish(p);
  exchange.leave();
}

template <class Exchange, int kHalves, int kWarps, int kTiles = 1>
constexpr TeamKernel kKernel =
    rnn_team_forward<TeamShape<Exchange, kHalves, kWarps, false, kTiles>>;

}  // namespace

// Clusters and groups of 4 warps run the kernels built for 8.
TeamKernel forward_kernel(const Team& team) {
  const bool strict = team.halves == 2;
  if (team.tiles == 2) return kKernel<GroupExchange, 1, 8, 2>;
  if (team.variant == Variant::kCluster) {
    return strict ? kKernel<ClusterExchange, 2, 8> : kKernel<ClusterExchange, 1, 8>;
  }
  if (team.variant == Variant::kGroup) {
    return strict ? kKernel<GroupExchange, 2, 8> : kKernel<GroupExchange, 1, 8>;
  }
  if (team.warp_limit() == 16) return kKernel<BlockExchange, 1, 16>;
  return strict ? kKernel<BlockExchange, 2, 8> : kKernel<BlockExchange, 1, 8>;
}

}  // namespace fastrnn::rnn
