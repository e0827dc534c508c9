#include "cpu/rnn/plan.h"

#include "common/args.h"

namespace fastrnn {

// Writes the groups, teams and members that a shape gets to `plan`, for tests and for tuning.
FASTRNN_KERNEL(rnn_plan) {
  const LstmWork work{args["batch"],       args["tokens"],     args["longest"], args["input_size"],
                      args["hidden_size"], args["directions"], args["backward"]};
  const LstmPlan plan = plan_lstm(work, args["threads"]);
  std::ranges::copy(std::initializer_list{plan.groups, plan.teams, plan.members},
                    static_cast<int*>(args["plan"]));
  return 0;
}

}  // namespace fastrnn
