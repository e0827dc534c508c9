// The persistent forward kernel: a team takes one tile of sequences through all its steps.
//
// Each warp keeps the two strips of its octet, over the whole depth, and its cells' state. In a
// step it receives all of h, multiplies, computes its cells, and broadcasts its 8 units of the new
// h.
#include "cuda/lstm_team.cuh"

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

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSM)
    lstm_team_forward(const __grid_constant__ TeamPass p) {
  constexpr int kPlanes = Shape::kPlanes, kHeld = Shape::kHeld;
  constexpr bool kFar = !Shape::kAlone;  // An exchange between blocks empties L1.
  const Team team{Shape::kVariant, kPlanes, p.plan.team.warps,
                  Shape::kAlone ? 1 : p.plan.team.blocks};
  const int index = block_index() / team.blocks, rank = block_index() % team.blocks;
  const Job job(p, index);
  if (job.steps == 0) return;
  const int octet = rank * team.warps + warp();
  const int chunks = Shape::kAlone ? Shape::kLonePanels / 2 : team.chunks(false);

  // The product runs over all held panels, so the h beyond the team's octets must be zero.
  typename Shape::Exchange exchange(p, index, rank);
  exchange.for_each_inbox([&](char* inbox) {
    for (int i = team.octets() + warp(); i < chunks * kOctetsPerChunk; i += team.warps) {
      write_octet(reinterpret_cast<Chunk<kPlanes>*>(inbox), i, {0, 0});
    }
  });
  exchange.open();

  const ResidentWeights<kPlanes, kHeld> weights(
      p, job.direction, exchange.spare_memory(), 2 * chunks - kHeld,
      [&](int i) { return PanelIndex{2 * octet + i % 2, i / 2}; });
  ForwardCells<kPlanes> cells(p, {p, job.direction, job.tile, 0}, octet);
  exchange.broadcast(octet, cells.first_operand(p));
  exchange.close();
#pragma unroll 1
  for (int remaining = job.steps; remaining > 0; --remaining) {
    float sums[2][4] = {};
    multiply(sums, weights, exchange.template receive_chunks<kPlanes>(team.octets()), chunks);
    cells.compute(p, sums);
    // A group's signal would wait for the loads, and its exchange is long enough to hide them.
    if (Shape::kVariant != Variant::kGroup) cells.template fetch<kFar>(p);
    if (remaining > 1) {
      exchange.broadcast(octet, cells.operand());
      exchange.close();
    }
    if (Shape::kVariant == Variant::kGroup) cells.template fetch<kFar>(p);
    cells.record(p);  // While h travels.
    cells.template advance<kFar>(p);
  }
  cells.finish(p);
  exchange.leave();
}

template <class Exchange, int kPlanes, int kWarps>
constexpr TeamKernel kKernel = lstm_team_forward<TeamShape<Exchange, kPlanes, kWarps, false>>;

}  // namespace

// Clusters and groups of 4 warps run the kernels built for 8.
TeamKernel forward_kernel(const Team& team) {
  const bool strict = team.planes == 2;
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
