// Lets benchmarks/gpu_host.py time the host alone. While a tape plays, every kernel in the
// library's table only gives back what a recorded call wrote and returned. The boundary reaches it
// as it reaches a real kernel, without Python.
#include <chrono>
#include <cstring>

#include "common/args.h"

namespace fastrnn::emulator {
namespace {

// For each call, its result and a list of [an argument's name, its recorded values, their bytes].
std::vector<Value> tape;
size_t turn;
std::chrono::nanoseconds copying;
std::vector<Kernel> real_kernels;

int64_t play(const Args& args) {
  const auto start = std::chrono::steady_clock::now();
  const std::vector<Value>& call = tape.at(turn++ % tape.size()).items;
  for (const Value& tensor : call[1].items) {
    const std::vector<Value>& fields = tensor.items;
    const char* name = fields[0];
    memcpy(args[name], fields[1], fields[2]);
  }
  copying += std::chrono::steady_clock::now() - start;
  return call[0];
}

// Plays `tape` over and over. An empty one brings the real kernels back.
FASTRNN_KERNEL(emulator_play) {
  if (real_kernels.empty()) real_kernels = registered_kernels();
  tape = args["tape"].items;
  turn = 0;
  for (size_t i = 0; i < real_kernels.size(); ++i) {
    const bool replaced = !tape.empty() && !real_kernels[i].name.starts_with("emulator_");
    registered_kernels()[i].run = replaced ? play : real_kernels[i].run;
  }
  return 0;
}

FASTRNN_KERNEL(emulator_nanoseconds_played) { return copying.count(); }

}  // namespace
}  // namespace fastrnn::emulator
