// Prints how evenly the CPU kernels' own partitions spread work over 64 threads, without running
// them: a name, the threads used, and the mean share of those over the largest.
#include <cstdio>
#include <numeric>
#include <random>

#include "cpu/attention/plan.h"
#include "cpu/gemm/shared_matmul.h"
#include "cpu/rnn/plan.h"
#include "cpu/rnn/sequences.h"
#include "cpu/runtime/partition.h"

using namespace fastrnn;

constexpr int kThreads = 64;
using Lengths = std::vector<int64_t>;

Lengths log_normal(int count, double median, double sigma) {
  std::mt19937 generator(count);
  std::lognormal_distribution<double> draw(std::log(median), sigma);
  Lengths lengths(count);
  for (int64_t& length : lengths) length = std::ceil(draw(generator) - 1e-6);
  return lengths;
}

void report(const char* name, std::vector<double> work) {
  std::erase(work, 0.0);
  const double mean = std::reduce(work.begin(), work.end()) / work.size();
  printf("%s: %zu %.3f\n", name, work.size(), mean / std::ranges::max(work));
}

// Those in `null` are zero.
Args arguments(std::initializer_list<std::pair<const char*, int64_t>> given,
               std::initializer_list<const char*> null) {
  Args args;
  for (const auto& [name, value] : given) args.entries.emplace_back(name, Value{value});
  for (const char* name : null) args.entries.emplace_back(name, Value{});
  return args;
}

int64_t address(const Lengths& lengths) { return reinterpret_cast<int64_t>(lengths.data()); }

void lstm(const char* name, int inputs, int hidden, int directions, const Lengths& lengths,
          bool backward) {
  const int64_t batch = lengths.size(), steps = std::ranges::max(lengths);
  const Args args = arguments(
      {{"batch", batch}, {"steps", steps}, {"hidden_size", hidden}, {"lengths", address(lengths)}},
      {"rows", "input_size", "directions", "reverse", "cached_tokens", "offsets", "batch_sizes",
       "batch_stride", "time_stride", "resets"});
  const RnnLayout layout{args};
  const Sequences sequences(layout, false);
  const RnnPlan plan =
      plan_rnn({batch, sequences.tokens(), steps, inputs, hidden, directions, backward}, kThreads);
  std::vector<double> work(kThreads);
  for (int rank = 0; rank < plan.threads(); ++rank) {
    const int64_t units = partition_vectors(hidden, rank % plan.members, plan.members).size();
    for (int task = rank / plan.members; task < directions * plan.groups; task += plan.teams) {
      for_each_wave(sequences, layout, task / directions, plan.groups, [&](const Wave& wave) {
        for (int64_t i = 0; i < wave.size; ++i) work[rank] += units * wave[i].length;
      });
    }
  }
  report((name + std::string(backward ? ", backward" : "")).c_str(), work);
}

void attention(const char* name, int64_t queries, const Lengths& keys) {
  Args args = arguments({{"rows", keys.size()},
                         {"query_slots", queries},
                         {"lengths", address(keys)},
                         {"key_slots", std::ranges::max(keys)},
                         {"key_width", 256},
                         {"value_width", 256}},
                        {"query_offsets", "query_total", "key_offsets", "key_total", "mask",
                         "query", "key", "value", "weight_slots", "scale", "strides"});
  args.entries.back().second.items.resize(6);
  const AttentionParams p{args};
  const std::vector<Boundary> boundaries = partition_queries(p, kThreads, false);
  std::vector<double> work(kThreads);
  for (size_t part = 0; part + 1 < boundaries.size(); ++part) {
    for_each_row(p, boundaries[part], boundaries[part + 1],
                 [&](int64_t row, Range own) { work[part] += own.size() * keys[row]; });
  }
  report(name, work);
}

// As softmax, kmax, the beam loss and the selection's gradient share their rows.
void rows(const char* name, const Lengths& lengths) {
  Lengths before(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), before.begin() + 1);
  std::vector<double> work;
  for (int rank = 0; rank < kThreads; ++rank) {
    const Range own =
        partition_by_work(lengths.size(), [&](int64_t i) { return before[i]; }, rank, kThreads);
    work.push_back(before[own.end] - before[own.begin]);
  }
  report(name, work);
}

void product(const char* name, int64_t height, int64_t width) {
  std::vector<double> work;
  for (int rank = 0; rank < kThreads; ++rank) {
    const Block block(height, width, rank, kThreads);
    work.push_back(block.rows().size() * block.columns(width).size());
  }
  report(name, work);
}

int main() {
  for (const bool backward : {false, true}) {
    lstm("LSTM, 32 passages", 256, 256, 2, log_normal(32, 111, 0.48), backward);
    lstm("LSTM, 96 sentences", 400, 200, 2, log_normal(96, 26, 0.47), backward);
    lstm("LSTM, 150 sentences", 2400, 400, 2, log_normal(150, 26, 0.47), backward);
    lstm("LSTM, 512 words", 50, 64, 2, log_normal(512, 4, 0.4), backward);
    lstm("LSTM, dense, narrow", 32, 128, 1, Lengths(256, 365), backward);
    lstm("LSTM, dense, wide", 1024, 1024, 1, Lengths(96, 2000), backward);
    lstm("LSTM, dense, batch 16", 512, 256, 2, Lengths(16, 259), backward);
    lstm("LSTM, one sequence", 512, 512, 1, Lengths(1, 750), backward);
  }
  attention("attention, one row", 4000, {4000});
  attention("attention, 32 rows", 200, log_normal(32, 111, 0.48));
  attention("attention, one query", 1, log_normal(1024, 111, 0.48));
  rows("rows", log_normal(2000, 26, 0.47));
  product("the decoder's weight gradients", 1024, 768);
}
