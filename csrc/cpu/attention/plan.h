// The arguments of masked_attention, and how its queries are shared among threads.
#pragma once

#include <vector>

#include "cpu/attention/matmuls.h"
#include "cpu/attention/softmax.h"

namespace fastrnn {

// An input whose features are adjacent. `row_stride` is unused when it is ragged.
struct StridedTokens {
  const void* data;
  int64_t row_stride, token_stride;

  template <class T>
  Matrix<const T> at(const TokenRows& rows, int64_t row, int64_t token) const {
    const int64_t start = rows.offsets ? rows.begin(row) * token_stride : row * row_stride;
    return {static_cast<const T*>(data) + start + token * token_stride, token_stride};
  }
};

struct AttentionParams {
  const Args& args;
  int64_t rows = args["rows"];
  TokenRows queries{args["query_offsets"], nullptr, rows, args["query_slots"], args["query_total"]};
  TokenRows keys{args["key_offsets"], args["lengths"], rows, args["key_slots"], args["key_total"]};
  const uint8_t* mask = args["mask"];  // [rows, key_slots], or null.
  StridedTokens query = strided("query", 0), key = strided("key", 1), value = strided("value", 2);
  int64_t key_width = args["key_width"], value_width = args["value_width"];
  // Each query has this many weights. If negative, each row has one query, and each key one weight.
  int64_t weight_slots = args["weight_slots"];
  float scale = args["scale"];

  StridedTokens strided(const char* name, int index) const {
    const std::vector<Value>& strides = args["strides"].items;
    return {args[name], strides.at(2 * index), strides.at(2 * index + 1)};
  }

  void require_valid() const {
    queries.require_valid();
    keys.require_valid();
    require_in_bounds(weight_slots < 0 || keys.longest() <= weight_slots);
  }

  // Where the weights of a row's query lie.
  Range weights_of(int64_t row, int64_t query) const {
    if (weight_slots < 0) return {keys.begin(row), keys.begin(row + 1)};
    const int64_t begin = (queries.begin(row) + query) * weight_slots;
    return {begin, begin + weight_slots};
  }

  int64_t real_keys(int64_t row) const {
    const int64_t length = keys.length(row);
    if (!mask) return length;
    const uint8_t* flags = mask + keys.begin(row);
    return std::count(flags, flags + length, 0);
  }
};

// A place between two queries.
struct Boundary {
  int64_t row, query;
};

// Partitions the queries into runs of equal cost, at most one for each thread. A costly row is
// split inside, so that a batch of one also uses every thread.
inline std::vector<Boundary> partition_queries(const AttentionParams& p, int threads,
                                               bool backward) {
  // Costs are in multiply-adds. Reading a key costs as much as using it for kRead queries, and
  // writing a query's results as much as kWrite more keys.
  constexpr int64_t kRead = 4, kWrite = 6, kOverhead = 32, kParallelCost = 400'000, kGrain = 12;
  const auto cost = [&](int64_t row) {
    const double keys = p.real_keys(row), queries = p.queries.slots(row);
    const double gradients = backward ? kRead * p.keys.slots(row) : 0;
    const double uses = (queries + kRead) * keys + kWrite * queries + 1;
    return ((backward ? 2 : 1) * uses + gradients) * (p.key_width + p.value_width + kOverhead);
  };
  std::vector<Boundary> boundaries{{0, 0}};
  double total = 0, spent = 0;
  for (int64_t row = 0; threads > 1 && row < p.rows; ++row) total += cost(row);
  const int parts = total < kParallelCost ? 1 : threads;
  int64_t row = 0;
  for (int part = 1; part < parts; ++part) {
    const double goal = total * part / parts;
    while (row + 1 < p.rows && spent + cost(row) <= goal) spent += cost(row++);
    const int64_t queries = p.queries.slots(row);
    const bool costly = 16 * cost(row) > total / parts;
    const int64_t pieces = costly ? std::max<int64_t>(queries / kGrain, 1) : 1;
    const int64_t piece = std::lround((goal - spent) / cost(row) * pieces);
    boundaries.push_back(piece < pieces ? Boundary{row, piece * queries / pieces}
                                        : Boundary{row + 1, 0});
  }
  boundaries.push_back({p.rows, 0});
  return boundaries;
}

// Calls body(row, range of its queries) for the rows between two boundaries, empty ones included.
template <class Body>
void for_each_row(const AttentionParams& p, Boundary from, Boundary to, Body body) {
  for (int64_t row = from.row; row < to.row; ++row) {
    body(row, Range{row == from.row ? from.query : 0, p.queries.slots(row)});
  }
  const Range last{to.row == from.row ? from.query : 0, to.query};
  if (last.size() > 0) body(to.row, last);
}

}  // namespace fastrnn
