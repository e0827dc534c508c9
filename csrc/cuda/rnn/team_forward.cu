// The persistent forward kernel: a team takes its sequences through all their steps.
//
// Each warp keeps the two strips of its octet, over the whole depth, and its cells' state. In a
// step it receives all of h, multiplies, computes its cells, and broadcasts its 8 units of the new
// h.
#include "cuda/rnn/team.cuh"

namespace fastrnn::lstm {
namespace {

// Panel 2 * chunk + s belongs to the octet's strip s.
template <int kPlanes, int kHeld>
FASTRNN_DEVICE void multiply(float (&sums)[2][4], const ResidentWeights<kPlanes, kHeld>& weights,
                             const Chunk<kPlanes>* h, int chunks) {
  // Odd chunks have sums of their own, which halves the chain of dependent `mma`. Two planes
  // have no such chain.
  float odd[2][4] = {};
#pragma unroll
  for (int chunk = 0; chunk < kHeld / 2; ++chunk) {
    const auto columns = Columns<kPlanes>::of(h[chunk]);
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      add_product(kPlanes == 1 && chunk % 2 ? odd[s] : sums[s], weights.held(2 * chunk + s),
                  columns);
    }
  }
#pragma unroll(4 / kPlanes)
  for (int chunk = kHeld / 2; chunk < chunks; ++chunk) {
    const auto columns = Columns<kPlanes>::of(h[chunk]);
#pragma unroll
    for (int s = 0; s < 2; ++s) add_product(sums[s], weights.spilled(2 * chunk + s), columns);
  }
  if constexpr (kPlanes == 1) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] += odd[i / 4][i % 4];
  }
}

// For two tiles. Warps w and w + 4 have the same octet, and take its even and its odd chunks. Each
// then hands the other its sums for the other's tile.
template <int kHeld>
FASTRNN_DEVICE void multiply_pair(float (&sums)[2][4], const ResidentWeights<1, kHeld>& weights,
                                  const Chunk<1>* h, int chunks, Sums* swap) {
  const int mine = warp() / kOctetsPerChunk;
  Packet<float, 4> theirs[2] = {};
  const auto add_chunk = [&](int chunk, auto panel) {
    const Chunk<1>* both = h + 2 * (2 * chunk + mine);
    const auto own = Columns<1>::of(both[mine]), other = Columns<1>::of(both[1 - mine]);
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      const Weights<1> strip = panel(2 * chunk + s);
      add_product(sums[s], strip, own);
      add_product(theirs[s].items, strip, other);
    }
  };
#pragma unroll
  for (int chunk = 0; chunk < kHeld / 2; ++chunk)
    add_chunk(chunk, [&](int i) { return weights.held(i); });
#pragma unroll 2
  for (int chunk = kHeld / 2; chunk < chunks; ++chunk)
    add_chunk(chunk, [&](int i) { return weights.spilled(i); });
#pragma unroll
  for (int s = 0; s < 2; ++s) swap[2 * warp() + s].lanes[lane()] = theirs[s];
  sync_block();
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    const Packet<float, 4> part = swap[2 * (warp() ^ kOctetsPerChunk) + s].lanes[lane()];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[s][i] += part.items[i];
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSM)
    lstm_team_forward(const __grid_constant__ TeamPass p) {
  constexpr int kPlanes = Shape::kPlanes, kHeld = Shape::kHeld, kTiles = Shape::kTiles;
  constexpr bool kFar = !Shape::kAlone;  // An exchange between blocks empties L1.
  const Team team{Shape::kVariant, kPlanes, kTiles > 1 ? Shape::kWarps : p.plan.team.warps,
                  Shape::kAlone ? 1 : p.plan.team.blocks, kTiles};
  const int index = block_index() / team.blocks, rank = block_index() % team.blocks;
  const Job job(p, team, index, rank);
  if (job.steps == 0) return;
  // Each warp of the team has a slot in h: an octet of a tile.
  const int slot = rank * team.warps + warp(), slots = team.blocks * team.warps;
  const int chunks = Shape::kAlone ? Shape::kLonePanels / 2 : team.warp_chunks();

  // The product runs over all held panels, so the h beyond the team's slots must be zero.
  typename Shape::Exchange exchange(p, index, rank);
  exchange.for_each_inbox([&](char* inbox) {
    for (int i = slots + warp(); i < chunks * kTiles * kTiles * kOctetsPerChunk; i += team.warps) {
      write_octet(reinterpret_cast<Chunk<kPlanes>*>(inbox), i, {0, 0});
    }
  });
  exchange.open();

  const ResidentWeights<kPlanes, kHeld> weights(
      p, job.direction, exchange.spare_memory() + team.swap_bytes(), 2 * chunks - kHeld,
      [&](int i) {
        if (kTiles == 1) return PanelIndex{2 * slot + i % 2, i / 2};
        const int octet = rank * kOctetsPerChunk + warp() % kOctetsPerChunk;
        return PanelIndex{2 * octet + i % 2, i / 2 * 2 + warp() / kOctetsPerChunk};
      });
  ForwardCells<kPlanes> cells(p, {p, job.direction, job.tile, 0}, job.octet);
  exchange.broadcast(slot, cells.first_operand(p));
  exchange.close();
#pragma unroll 1
  for (int remaining = job.steps; remaining > 0; --remaining) {
    float sums[2][4] = {};
    const Chunk<kPlanes>* h = exchange.template receive_chunks<kPlanes>(slots);
    if constexpr (kTiles == 1) {
      multiply(sums, weights, h, chunks);
    } else {
      multiply_pair(sums, weights, h, chunks, reinterpret_cast<Sums*>(exchange.spare_memory()));
    }
    cells.compute(p, sums);
    // A group's signal would wait for the loads, and its exchange is long enough to hide them.
    if (Shape::kVariant != Variant::kGroup) cells.template fetch<kFar>(p);
    if (remaining > 1) {
      exchange.broadcast(slot, cells.operand());
      exchange.close();
    }
    if (Shape::kVariant == Variant::kGroup) cells.template fetch<kFar>(p);
    cells.record(p);  // While h travels.
    cells.template advance<kFar>(p);
  }
  cells.finish(p);
  exchange.leave();
}

template <class Exchange, int kPlanes, int kWarps, int kTiles = 1>
constexpr TeamKernel kKernel =
    lstm_team_forward<TeamShape<Exchange, kPlanes, kWarps, false, kTiles>>;

}  // namespace

// Clusters and groups of 4 warps run the kernels built for 8.
TeamKernel forward_kernel(const Team& team) {
  const bool strict = team.planes == 2;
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

}  // namespace fastrnn::lstm
