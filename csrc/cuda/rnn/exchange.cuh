// How the blocks of a team pass h (forward) or partial sums of dh (backward) to each other.
//
// All threads of a team alternate between sending a round and receiving it:
//
//   broadcast(...) ... close(); inbox = receive_k_tiles();     forward: every block gets all of h
//   put(...) ...       close(); inbox = receive_sums();       backward: each gets its own M tiles
//
// Rounds use two buffers in turn, and need no message to say that a buffer is free. Whoever sends
// round n + 2 has received round n + 1, which every block sent after it had read round n.
// Every send is a release, and its values also depend on those reads.
#pragma once

#include "cuda/rnn/operands.cuh"
#include "cuda/rnn/pass.cuh"

namespace fastrnn::rnn {

// The two inboxes in a block's shared memory.
class SharedInboxes {
 public:
  // The shared memory that the exchange leaves to the kernel.
  FASTRNN_DEVICE char* spare_memory() const { return first() + 2 * bytes_; }
  FASTRNN_DEVICE int parity() const { return round_ % 2; }

  // Gives `fill` each buffer of h that warps will read, before `open`.
  template <class Fill>
  FASTRNN_DEVICE void for_each_inbox(Fill fill) const {
    fill(first());
    fill(first() + bytes_);
  }

 protected:
  FASTRNN_DEVICE explicit SharedInboxes(const TeamPass& p) : bytes_(p.inbox_bytes) {}

  FASTRNN_DEVICE static char* first() { return shared_memory<char>() + Team::kMailboxBytes; }

  template <class T>
  FASTRNN_DEVICE T* inbox() const {
    return reinterpret_cast<T*>(first() + parity() * bytes_);
  }

  int bytes_;
  uint32_t round_ = 0;
};

template <int kHalves>
FASTRNN_DEVICE uint32_t* matrix_of(KTile<kHalves>* k_tiles, int unit_group, int half) {
  return k_tiles[unit_group / kUnitGroupsPerKTile].matrices[half][unit_group % kUnitGroupsPerKTile];
}

template <int kHalves>
FASTRNN_DEVICE void write_unit_group(KTile<kHalves>* k_tiles, int unit_group,
                                     const Pair<kHalves>& pair) {
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    matrix_of(k_tiles, unit_group, half)[lane()] = pair.words[half];
  }
}

// A team of one block.
class BlockExchange : public SharedInboxes {
 public:
  static constexpr Variant kVariant = Variant::kBlock;

  FASTRNN_DEVICE BlockExchange(const TeamPass& p, int, int) : SharedInboxes(p) {}

  FASTRNN_DEVICE void open() {}
  FASTRNN_DEVICE void close() {}
  FASTRNN_DEVICE void leave() {}

  template <int kHalves>
  FASTRNN_DEVICE void broadcast(int unit_group, const Pair<kHalves>& pair) {
    write_unit_group(inbox<KTile<kHalves>>(), unit_group, pair);
  }

  FASTRNN_DEVICE void put(int, int place, Packet<float, 4> sums) {
    inbox<Sums>()[place].lanes[lane()] = sums;
  }

  template <int kHalves>
  FASTRNN_DEVICE const KTile<kHalves>* receive_k_tiles(int) {
    return receive<KTile<kHalves>>();
  }
  FASTRNN_DEVICE const Sums* receive_sums() { return receive<Sums>(); }

 private:
  template <class T>
  FASTRNN_DEVICE const T* receive() {
    sync_block();
    const T* received = inbox<T>();
    ++round_;
    return received;
  }
};

// A cluster. Senders store straight into their peers' inboxes, each of which has a mailbox that
// counts the bytes, so a step has no cluster barrier.
class ClusterExchange : public SharedInboxes {
 public:
  static constexpr Variant kVariant = Variant::kCluster;

  FASTRNN_DEVICE ClusterExchange(const TeamPass& p, int, int)
      : SharedInboxes(p), blocks_(p.plan.team.blocks) {}

  FASTRNN_DEVICE void open() {
    if (thread_index() < 2) open_mailbox(shared_memory<uint64_t>() + thread_index());
    sync_cluster();  // No block may send to a peer that has not started and opened its mailboxes.
  }
  FASTRNN_DEVICE void close() {}

  // Past this barrier every block has received its last round, so no store is in flight.
  FASTRNN_DEVICE void leave() {
    sync_cluster();
    if (thread_index() < 2) close_mailbox(shared_memory<uint64_t>() + thread_index());
  }

  // The four lanes of a unit gather its row of 16 bytes, and each sends it to a quarter of the
  // blocks.
  template <int kHalves>
  FASTRNN_DEVICE void broadcast(int unit_group, const Pair<kHalves>& pair) {
    sync_warp();  // A peer hears from one lane in four, which must speak for the others' reads.
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      Words row;
#pragma unroll
      for (int i = 0; i < 4; ++i) row.items[i] = shuffle(pair.words[half], 4 * quad() + i);
      uint32_t* target = matrix_of(inbox<KTile<kHalves>>(), unit_group, half) + 4 * quad();
#pragma unroll
      for (int i = 0; i < kLargestCluster / 4; ++i) {
        const int rank = quad_lane() + 4 * i;
        if (rank < blocks_) send_async(rank, target, row, mailbox());
      }
    }
  }

  FASTRNN_DEVICE void put(int rank, int place, Packet<float, 4> sums) {
    send_async(rank, &inbox<Sums>()[place].lanes[lane()], bit_cast<Words>(sums), mailbox());
  }

  template <int kHalves>
  FASTRNN_DEVICE const KTile<kHalves>* receive_k_tiles(int unit_groups) {
    return receive<KTile<kHalves>>(unit_groups * kHalves * kWarpSize * sizeof(uint32_t));
  }
  FASTRNN_DEVICE const Sums* receive_sums() { return receive<Sums>(bytes_); }

 private:
  FASTRNN_DEVICE uint64_t* mailbox() const { return shared_memory<uint64_t>() + parity(); }

  template <class T>
  FASTRNN_DEVICE const T* receive(int bytes) {
    if (thread_index() == 0) expect_bytes(mailbox(), bytes);
    wait_for_mailbox(mailbox(), round_ / 2 % 2);
    const T* received = inbox<T>();
    ++round_;
    return received;
  }

  int blocks_;
};

// Blocks of a cooperative launch. They write to global memory, which stays in L2, and then add one
// to the team's counter.
class GroupExchange {
 public:
  static constexpr Variant kVariant = Variant::kGroup;

  FASTRNN_DEVICE GroupExchange(const TeamPass& p, int team, int rank)
      : p_(p),
        buffers_(p.scratch.exchange + team * p.group_bytes),
        counter_(p.scratch.counters + (p.first_job + team) * Scratch::kCounterStride),
        rank_(rank) {}

  FASTRNN_DEVICE char* spare_memory() const { return inbox() + (p_.backward ? 0 : p_.inbox_bytes); }
  FASTRNN_DEVICE int parity() const { return round_ % 2; }

  template <class Fill>
  FASTRNN_DEVICE void for_each_inbox(Fill fill) const {
    fill(inbox());
  }

  FASTRNN_DEVICE void open() {}
  FASTRNN_DEVICE void leave() {}

  template <int kHalves>
  FASTRNN_DEVICE void broadcast(int unit_group, const Pair<kHalves>& pair) {
    write_unit_group(buffer<KTile<kHalves>>(0), unit_group, pair);
  }

  FASTRNN_DEVICE void put(int rank, int place, Packet<float, 4> sums) {
    buffer<Sums>(rank)[place].lanes[lane()] = sums;
  }

  FASTRNN_DEVICE void close() {
    sync_block();  // So that one thread's release covers what all have written.
    if (thread_index() == 0) signal_counter(counter_);
  }

  // Every warp reads all of h, so it is worth a copy in shared memory.
  template <int kHalves>
  FASTRNN_DEVICE const KTile<kHalves>* receive_k_tiles(int unit_groups) {
    const Words* source = receive<Words>(0);
    const int count =
        unit_groups / kUnitGroupsPerKTile * int(sizeof(KTile<kHalves>) / sizeof(Words));
    for (int i = thread_index(); i < count; i += block_size()) {
      copy_async(reinterpret_cast<Words*>(inbox()) + i, source + i);
    }
    commit_copies();
    wait_for_copies<0>();
    sync_block();
    return reinterpret_cast<const KTile<kHalves>*>(inbox());
  }
  FASTRNN_DEVICE const Sums* receive_sums() { return receive<Sums>(rank_); }

 private:
  FASTRNN_DEVICE static char* inbox() { return shared_memory<char>() + Team::kMailboxBytes; }

  template <class T>
  FASTRNN_DEVICE T* buffer(int rank) const {
    return reinterpret_cast<T*>(buffers_ + (2 * rank + parity()) * p_.inbox_bytes);
  }

  // No block signals a round before all have signalled the one before, so one count serves.
  template <class T>
  FASTRNN_DEVICE const T* receive(int rank) {
    const T* received = buffer<T>(rank);
    ++round_;
    if (thread_index() == 0) wait_for_counter(counter_, round_ * p_.plan.team.blocks);
    sync_block();  // So that one thread's acquire covers what all will read.
    return received;
  }

  const TeamPass& p_;
  char* buffers_;
  uint32_t* counter_;
  int rank_;
  uint32_t round_ = 0;
};

}  // namespace fastrnn::rnn
