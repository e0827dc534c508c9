"""The limits of a beam search. The commands' options read them without importing torch."""

WIDEST_BEAM = 2048  # As kLargestK in csrc/common/kmax.h.
MOST_ENDS = 64  # As kMostEnds in csrc/common/beam_step.h.
LONGEST_HYPOTHESIS = 16384
LARGEST_PENALTY = 8  # Every length to this power fits in float32.
