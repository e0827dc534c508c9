// Splitting items of unequal cost between threads.
#pragma once

#include <algorithm>
#include <ranges>

#include "common/portable.h"

namespace fastrnn {

// One of `parts` consecutive ranges of [0, count) that hold about equal work. work_before(i) is the
// cost of the items before i: zero at first, and higher with every item.
template <class WorkBefore>
Range partition_by_work(int64_t count, WorkBefore work_before, int64_t part, int64_t parts) {
  const auto items = std::views::iota(int64_t{0}, count);
  const auto first_from = [&](int64_t work) -> int64_t {
    return std::ranges::lower_bound(items, work, {}, work_before) - items.begin();
  };
  const Range work = partition(work_before(count), part, parts);
  return {first_from(work.begin), first_from(work.end)};
}

}  // namespace fastrnn
