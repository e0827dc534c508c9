// Small kernels, valid and faulty, that test the emulator itself.
#include "cuda/runtime/device.cuh"

namespace fastrnn {
namespace {

struct Params {
  const Args& args;
  const uint32_t* input = args["input"];
  uint32_t* output = args["output"];
  int shift = args["shift"];
};

// Each block reverses its part of the input through shared memory. A `shift` misreads the input.
__global__ void reverse(Params p) {
  uint32_t* shared = shared_memory<uint32_t>();
  const int at = block_index() * block_size() + thread_index();
  shared[thread_index()] = p.input[at + p.shift];
  sync_block();
  p.output[at] = shared[block_size() - 1 - thread_index()];
}

// Writes the input at `shift` elements past its place, through an asynchronous copy.
__global__ void copy(Params p) {
  Words* mine = shared_memory<Words>() + thread_index();
  copy_async(mine, p.input + 4 * thread_index());
  commit_copies();
  wait_for_copies<0>();
  *reinterpret_cast<Words*>(p.output + 4 * thread_index() + p.shift) = *mine;
}

__global__ void unwritten(Params p) { p.output[thread_index()] = *shared_memory<uint32_t>(); }

// Records the order in which threads run.
__global__ void queue(Params p) {
  p.output[1 + atomic_add(p.output, 1)] = block_index() * block_size() + thread_index();
}

// Only `shift` lanes reach the shuffle.
__global__ void rotate(Params p) {
  const int lane = thread_index();
  if (lane < p.shift) p.output[lane] = shuffle(p.input[lane], lane + 1);
}

__global__ void gather(Params p) {
  const uint32_t index = p.input[thread_index()], count = block_size();
  assert_in_bounds(index < count);
  p.output[thread_index()] = p.input[min(index, count - 1)];
}

// The input holds each lane's six operand registers.
__global__ void multiply(Params p) {
  const uint32_t* words = p.input + 6 * thread_index();
  const uint32_t a[4] = {words[0], words[1], words[2], words[3]};
  float sums[4] = {};
  mma(sums, a, words[4], words[5]);
  for (int i = 0; i < 4; ++i) p.output[4 * thread_index() + i] = bit_cast<uint32_t>(sums[i]);
}

// The input holds 32 rows of 16 bytes.
__global__ void matrices(Params p) {
  uint32_t *row = shared_memory<uint32_t>() + 4 * thread_index(), fragment[4];
  for (int i = 0; i < 4; ++i) row[i] = p.input[4 * thread_index() + i];
  sync_warp();
  load_transposed(fragment, row);
  for (int i = 0; i < 4; ++i) p.output[4 * thread_index() + i] = fragment[i];
}

// Each block of a cluster sends its part of the input to the next. A `shift` miscounts the bytes.
__global__ void pass_on(Params p) {
  Words* inbox = shared_memory<Words>();
  uint64_t* mailbox = reinterpret_cast<uint64_t*>(inbox + block_size());
  const int at = block_index() * block_size() + thread_index();
  if (thread_index() == 0) open_mailbox(mailbox);
  sync_cluster();
  send_async((block_index() + 1) % grid_size(), inbox + thread_index(),
             reinterpret_cast<const Words*>(p.input)[at], mailbox);
  if (thread_index() == 0) expect_bytes(mailbox, block_size() * sizeof(Words) + p.shift);
  wait_for_mailbox(mailbox, 0);
  reinterpret_cast<Words*>(p.output)[at] = inbox[thread_index()];
  sync_cluster();
  if (thread_index() == 0) close_mailbox(mailbox);
}

// Every block waits for all the others.
__global__ void barrier(Params p) {
  if (thread_index() == 0) signal_counter(p.output);
  wait_for_counter(p.output, grid_size());
}

int64_t run(void (*kernel)(Params), const Args& args) {
  const Grid grid{args["blocks"], args["threads"], args["shared_bytes"], args["cluster"],
                  args["cooperative"]};
  return launch(kernel, Stream(args), grid, Params{args});
}

FASTRNN_KERNEL(specimen_reverse) { return run(reverse, args); }
FASTRNN_KERNEL(specimen_reverse_part) {
  note_buffer(args["input"], 16 * sizeof(uint32_t));
  return run(reverse, args);
}
FASTRNN_KERNEL(specimen_copy) { return run(copy, args); }
FASTRNN_KERNEL(specimen_unwritten) { return run(unwritten, args); }
FASTRNN_KERNEL(specimen_queue) { return run(queue, args); }
FASTRNN_KERNEL(specimen_rotate) { return run(rotate, args); }
FASTRNN_KERNEL(specimen_gather) { return run(gather, args); }
FASTRNN_KERNEL(specimen_pass_on) { return run(pass_on, args); }
FASTRNN_KERNEL(specimen_barrier) { return run(barrier, args); }
FASTRNN_KERNEL(specimen_multiply) { return run(multiply, args); }
FASTRNN_KERNEL(specimen_matrices) { return run(matrices, args); }

}  // namespace
}  // namespace fastrnn
