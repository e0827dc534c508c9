// loss = logsumexp(scores of the paths) - score of the gold path, for each example.
//
// An example's search is a tree. Its root is the row of step 0, a node's children are the valid
// candidates of its row, and the paths end in the nodes of the step where gold falls off, or of the
// last. A thread owns whole examples. Backward grows the tree again, which costs less than keeping
// it, and then sums the paths' probabilities from the leaves up.
#include <cmath>

#include "cpu/runtime/memory.h"
#include "cpu/runtime/offsets.h"
#include "cpu/runtime/partition.h"
#include "cpu/runtime/threads.h"
#include "cpu/simd/math.h"

namespace fastrnn {
namespace {

constexpr int64_t kThreadedWork = 8192;

struct Step {
  const void* scores;         // [tokens]
  const int64_t* offsets;     // [rows + 1]
  const int64_t* candidates;  // [rows, k]
  const int64_t* gold;        // [examples]
  int64_t tokens, rows, k;
  int64_t first_token;          // In the gradient, which holds the steps end to end.
  std::vector<int64_t> groups;  // [examples + 1], as the previous step's candidates give them.

  Range rows_of(int64_t example) const { return {groups[example], groups[example + 1]}; }
  int64_t length(int64_t row) const { return offsets[row + 1] - offsets[row]; }
};

struct Search {
  std::vector<Step> steps;
  int64_t examples, tokens = 0, slots = 0;

  // Checks all but the candidates and gold, which are checked as the trees grow.
  explicit Search(const Args& args) : examples(args["examples"]) {
    for (size_t t = 0; t < args["scores"].items.size(); ++t) {
      const auto arg = [&](const char* name) -> const Value& { return args[name].items[t]; };
      Step step{arg("scores"), arg("offsets"), arg("candidates"),
                arg("gold"),   arg("tokens"),  arg("rows"),
                arg("widths"), tokens,         next_groups()};
      require_offsets(step.offsets, step.rows, step.tokens);
      require_in_bounds(step.groups.back() == step.rows);
      if (const int64_t* given = arg("groups")) {
        require_in_bounds(std::equal(step.groups.begin(), step.groups.end(), given));
      }
      tokens += step.tokens;
      slots += step.rows * step.k;
      steps.push_back(std::move(step));
    }
  }

 private:
  std::vector<int64_t> next_groups() const {
    std::vector<int64_t> groups(examples + 1);
    for (int64_t e = 0; e < examples; ++e) {
      int64_t rows = 1;
      if (!steps.empty()) {
        const Step& last = steps.back();
        rows = std::count_if(last.candidates + last.groups[e] * last.k,
                             last.candidates + last.groups[e + 1] * last.k,
                             [](int64_t candidate) { return candidate != -1; });
      }
      groups[e + 1] = groups[e] + rows;
    }
    return groups;
  }
};

void require_candidates(const Step& step, Range rows) {
  uint64_t strays = 0;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const uint64_t length = step.length(row);
    const int64_t* candidates = step.candidates + row * step.k;
    for (int64_t i = 0; i < step.k; ++i) strays |= uint64_t(candidates[i]) + 1 > length;
  }
  require_in_bounds(!strays);
}

// Nodes are numbered from the root, step by step, in the order of the candidates.
class Tree {
 public:
  // Returns the example's loss.
  template <class T, bool kBackward>
  float grow(const Search& search, int64_t example) {
    reserve(search, example);
    values_[0] = 0;
    leaves_ = {0, 1};
    gold_ = 0;
    bool fell_off = false;
    for (const Step& step : search.steps) {
      if (fell_off) {
        require_candidates(step, step.rows_of(example));
      } else {
        fell_off = add_step<T, kBackward>(step, example);
      }
    }
    return normalise();
  }

  // Adds `scale` times the loss's gradient to `grad`. Follows grow<T, true>.
  void add_gradient(float scale, float* grad) {
    float* weights = values_.data();
    const float factor = scale / total_;
    for (int64_t leaf = leaves_.begin; leaf < leaves_.end; ++leaf) weights[leaf] *= factor;
    weights[gold_] -= scale;
    for (int64_t node = leaves_.begin - 1; node >= 0; --node) {
      double mass = 0;
      for (int64_t child = children_[node]; child < children_[node + 1]; ++child) {
        grad[tokens_[child]] += weights[child];
        mass += weights[child];
      }
      weights[node] = mass;
    }
  }

 private:
  void reserve(const Search& search, int64_t example) {
    int64_t nodes = 2 + kLanes;  // The root, a fallen gold, and room for a last whole vector.
    for (const Step& step : search.steps) nodes += step.rows_of(example).size() * step.k;
    if (nodes <= capacity_) return;
    capacity_ = nodes + nodes / 2;
    values_ = Scratch<float>(capacity_);
    tokens_ = Scratch<int64_t>(capacity_);
    children_ = Scratch<int64_t>(capacity_);
  }

  // Gives each leaf its children, which become the leaves. Returns whether gold fell off.
  template <class T, bool kBackward>
  bool add_step(const Step& step, int64_t example) {
    const int64_t gold_parent = gold_, gold = step.gold[example], k = step.k;
    float* values = values_.data();
    int64_t* tokens = tokens_.data();
    int64_t count = leaves_.end, row = step.groups[example];
    bool fell_off = false;
    for (int64_t parent = leaves_.begin; parent < leaves_.end; ++parent, ++row) {
      const T* scores = static_cast<const T*>(step.scores) + step.offsets[row];
      const int64_t first_token = step.first_token + step.offsets[row];
      const uint64_t length = step.length(row);
      const float prefix = values[parent];
      const auto add_child = [&](int64_t position) {
        require_in_bounds(uint64_t(position) < length);
        if constexpr (kBackward) tokens[count] = first_token + position;
        values[count++] = prefix + widen(scores[position]);
      };
      const int64_t* candidates = step.candidates + row * k;
      const int64_t first_child = count;
      for (int64_t i = 0; i < k; ++i) {
        if (candidates[i] != -1) add_child(candidates[i]);
      }
      if (parent == gold_parent) {
        require_in_bounds(gold >= 0);
        const int64_t* found = std::find(candidates, candidates + k, gold);
        gold_ = first_child + (found - candidates) - std::count(candidates, found, -1);
        if ((fell_off = found == candidates + k)) add_child(gold);
      }
      if constexpr (kBackward) children_[parent] = first_child;
    }
    children_[leaves_.end] = count;
    leaves_ = {leaves_.end, count};
    return fell_off;
  }

  // Replaces each leaf's score by e^(score - best), sums those, and returns the loss.
  float normalise() {
    constexpr int64_t kRun = 64 * kLanes;  // Summed in float32; the runs are summed in float64.
    float* leaves = &values_[leaves_.begin];
    const int64_t count = leaves_.size();
    const float gold_score = values_[gold_];
    Vec top = splat(-INFINITY);
    store(leaves + count, top);
    for (int64_t i = 0; i < count; i += kLanes) top = max(load(leaves + i), top);
    const float best = reduce(top, [](Vec a, Vec b) { return max(a, b); });
    total_ = 0;
    for (int64_t first = 0; first < count; first += kRun) {
      Vec run{};
      for (int64_t i = first; i < std::min(first + kRun, count); i += kLanes) {
        const Vec weights = exp(load(leaves + i) - best);
        store(leaves + i, weights);
        run += weights;
      }
      total_ += sum(run);
    }
    return (best - gold_score) + std::log(total_);
  }

  Scratch<float> values_;      // A node's path score, and later its weight in the gradient.
  Scratch<int64_t> tokens_;    // Where its score is in the gradient.
  Scratch<int64_t> children_;  // Its first child.
  int64_t capacity_ = 0, gold_ = 0;
  Range leaves_{};
  double total_ = 0;
};

// Calls visit(tree, example) for each example.
template <class Visit>
void for_each_example(const Search& search, int64_t work, int threads, Visit visit) {
  if (work < kThreadedWork) threads = 1;
  const auto slots_before = [&](int64_t example) {
    int64_t slots = example;
    for (const Step& step : search.steps) slots += step.groups[example] * step.k;
    return slots;
  };
  parallel(threads, [&](int rank, int ranks) {
    Tree tree;
    const Range own = partition_by_work(search.examples, slots_before, rank, ranks);
    for (int64_t example = own.begin; example < own.end; ++example) visit(tree, example);
  });
}

struct Reduction {
  const Args& args;
  bool reduced = args["reduced"];
  double divisor = args["divisor"];  // The batch size for a mean, and otherwise 1.
};

template <class T>
void forward(const Search& search, Reduction reduction, T* loss, int threads) {
  std::vector<float> losses(search.examples);
  for_each_example(search, search.slots, threads, [&](Tree& tree, int64_t example) {
    losses[example] = tree.grow<T, false>(search, example);
  });
  if (!reduction.reduced) return void(std::ranges::transform(losses, loss, narrow<T>));
  double total = 0;
  for (const float one : losses) total += one;
  *loss = narrow<T>(total / reduction.divisor);
}

template <class T>
void backward(const Search& search, Reduction reduction, const T* grad_loss, float* grad,
              int threads) {
  prefer_huge_pages(grad, search.tokens * sizeof(float));
  const int64_t work = search.slots + search.tokens / 16;
  for_each_example(search, work, threads, [&](Tree& tree, int64_t example) {
    for (const Step& step : search.steps) {
      const Range rows = step.rows_of(example);
      float* own = grad + step.first_token;
      std::fill(own + step.offsets[rows.begin], own + step.offsets[rows.end], 0.0f);
    }
    tree.grow<T, true>(search, example);
    tree.add_gradient(widen(grad_loss[reduction.reduced ? 0 : example]) / reduction.divisor, grad);
  });
}

FASTRNN_KERNEL(cross_entropy_over_beam_forward) {
  dispatch(args["dtype"], [&]<class T>(T) {
    forward<T>(Search(args), Reduction{args}, args["loss"], args["threads"]);
  });
  return 0;
}

FASTRNN_KERNEL(cross_entropy_over_beam_backward) {
  dispatch(args["dtype"], [&]<class T>(T) {
    backward<T>(Search(args), Reduction{args}, args["grad_loss"], args["grad"], args["threads"]);
  });
  return 0;
}

}  // namespace
}  // namespace fastrnn
