"""The limits of a beam search. The commands' options read them without importing torch."""

WIDEST_BEAM = 2048  # As kLargestK in csrc/common/kmax.h.
LONGEST_HYPOTHESIS = 16384
LARGEST_PENALTY = 8  # Every length to this power fits in float32.
