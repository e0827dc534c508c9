// Clusters: their barrier, mailboxes, and asynchronous stores into a peer's shared memory.
#include <cstring>

#include "machine.h"

namespace fastrnn::emulator {
namespace {

int64_t offset_of(const void* shared, size_t bytes) {
  const int64_t offset = static_cast<const char*>(shared) - machine.current->block->memory();
  if (offset < 0 || offset + int64_t(bytes) > machine.grid.shared_bytes || offset % bytes) {
    fail("out-of-bounds or misaligned offset " + std::to_string(offset) + " of shared memory");
  }
  return offset;
}

// Opening a mailbox writes it and using it reads it, so a use must be ordered after the opening.
Mailbox& mailbox_in(Block& block, const uint64_t* mailbox) {
  const int64_t offset = offset_of(mailbox, 8);
  const auto found = block.mailboxes.find(offset);
  if (found == block.mailboxes.end()) fail("a mailbox was used before it was opened");
  record_access(block.memory() + offset, 8, Access::kRead);
  return found->second;
}

void end_phase_if_complete(Mailbox& mailbox) {
  if (!mailbox.expecting || mailbox.bytes != 0) return;
  ++mailbox.phase;
  mailbox.expecting = mailbox.last_phase_seen = false;
  for (Thread* thread : mailbox.barrier.waiting) wake(*thread);
  mailbox.barrier.waiting.clear();
}

}  // namespace

void sync_cluster(Site site) {
  if (!machine.grid.cluster) fail("a cluster barrier in a launch without clusters");
  arrive_and_wait(machine.cluster_barrier, machine.threads.size(), site);
}

void open_mailbox(uint64_t* mailbox) {
  check_access(mailbox, 8, 8, Access::kWrite, Space::kShared);
  if (!machine.current->block->mailboxes.try_emplace(offset_of(mailbox, 8)).second) {
    fail("a mailbox was opened twice");
  }
}

void close_mailbox(uint64_t* mailbox) {
  check_access(mailbox, 8, 8, Access::kWrite, Space::kShared);
  if (!machine.current->block->mailboxes.erase(offset_of(mailbox, 8))) {
    fail("a mailbox was closed that was not open");
  }
}

void expect_bytes(uint64_t* address, int bytes, Site site) {
  if (omitted(site)) return;
  Mailbox& mailbox = mailbox_in(*machine.current->block, address);
  if (mailbox.expecting || !mailbox.last_phase_seen || bytes >= 1 << 20) {
    fail("a mailbox expected bytes out of turn, or too many, at " + describe(site));
  }
  mailbox.expecting = true;
  mailbox.bytes += bytes;
  end_phase_if_complete(mailbox);
}

// A thread that wakes two phases late waits again, as it would on a GPU.
void wait_for_mailbox(uint64_t* address, int parity, Site site) {
  if (omitted(site)) return;
  Mailbox& mailbox = mailbox_in(*machine.current->block, address);
  while (mailbox.phase % 2 == parity) {
    mailbox.barrier.waiting.push_back(machine.current);
    suspend(site);
  }
  mailbox.last_phase_seen = true;
  mailbox.barrier.knowledge.acquire(*machine.current);
}

// The store may land at any time from now on, so its target turns to NaN at once.
void send_async(int rank, void* target, const Words& words, uint64_t* mailbox) {
  Thread& thread = *machine.current;
  if (machine.grid.cluster < 2) fail("an asynchronous store needs a cluster of two blocks or more");
  if (rank < 0 || rank >= machine.grid.cluster) fail("an asynchronous store left its cluster");
  Block& peer = machine.blocks[rank];
  if (peer.running == 0) fail("an asynchronous store to a block that has ended");
  char* remote = peer.memory() + offset_of(target, sizeof words);
  Mailbox& counter = mailbox_in(peer, mailbox);
  record_access(remote, sizeof words, Access::kWrite);
  memset(remote, 0xff, sizeof words);
  machine.stores.push_back({thread.block, &peer, remote, words, &counter, Release::by(thread)});
  ++thread.block->stores_in_flight;
  ++peer.stores_in_flight;
}

void land_a_store() {
  std::swap(machine.stores[machine.random() % machine.stores.size()], machine.stores.back());
  const Store& store = machine.stores.back();
  memcpy(store.target, &store.words, sizeof store.words);
  --store.from->stores_in_flight;
  --store.to->stores_in_flight;
  store.mailbox->barrier.knowledge.add(store.release);
  store.mailbox->bytes -= sizeof store.words;
  end_phase_if_complete(*store.mailbox);
  machine.stores.pop_back();
}

}  // namespace fastrnn::emulator
