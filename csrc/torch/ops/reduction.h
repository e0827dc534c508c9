// A loss's `reduction` argument.
#pragma once

#include "torch/call.h"

namespace fastrnn::boundary {

struct Reduction {
  bool reduces, mean;

  explicit Reduction(const Argument& name)
      : reduces(name.text != "none"), mean(name.text == "mean") {
    require(!reduces || mean || name.text == "sum");
  }

  // Of the result of `count` losses. It refers to `count`.
  Sizes shape(const int64_t& count) const { return std::span(&count, !reduces); }
};

}  // namespace fastrnn::boundary
