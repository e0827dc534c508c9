#include "cpu/rnn/plan.h"

#include "common/args.h"

namespace fastrnn {
namespace {

thread_local struct {
  RnnPlan plan{0, 0, 0};
  int64_t uses = 0;
} forced;

}  // namespace

RnnPlan choose_plan(const RnnWork& work, int threads, int unit_group) {
  if (threads <= 1) return {};
  const RnnPlan plan = forced.plan;
  if (std::min({plan.groups, plan.teams, plan.members}) < 1 || plan.threads() > threads ||
      plan.groups > plan.teams || plan.members > ceil_div(work.hidden_size, unit_group)) {
    return plan_rnn(work, threads, unit_group);
  }
  ++forced.uses;
  return plan;
}

// For tests and tuning: this thread's later calls use the given plan, or with zeros their own.
// Returns how many calls used the plan that was forced before.
FASTRNN_KERNEL(rnn_force_plan) {
  forced.plan = {args["groups"], args["teams"], args["members"]};
  return std::exchange(forced.uses, 0);
}

}  // namespace fastrnn
