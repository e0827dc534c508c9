"""Compiles Triton kernels without a GPU: `python -m tests.support.triton_drivers NAME`.

Each module here is named after a file in kernels/ and has a function `drive(dtype)`. It calls ops
or launchers on CPU tensors, so as to reach every configuration that they can launch. Each launch is
compiled for every GPU, as its arguments specialise it, and is not run: outputs stay unwritten.
The driver of NAME must also reach every function in kernels/NAME_*.py.

The GPUs are sm_80 and sm_90, or those that FASTRNN_TEST_GPUS lists, as in `86,100,120`.
"""
