"""The Triton kernels, one file an op, and what Python needs of the CUDA ones.

An op in csrc/torch/ops/ launches `<op>.<name>` with the named arguments of its CPU kernel.
"""
