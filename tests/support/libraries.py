"""Makes the ops launch other kernels than their own."""

from contextlib import contextmanager
from unittest.mock import patch

from fastrnn import _backend
from fastrnn.kernels import cuda

_host_is_gpu = [False]


def configure():
    """Fresh memory then holds NaN, and native code asks again which devices have kernels."""
    _backend.native().configure(_host_is_gpu[-1], True)


@contextmanager
def _using(slot, library, owner, name):
    """`library` is a `Kernels`, or any object with a method for each kernel."""

    def use(kernels):
        _backend.native().use(slot, kernels.table if type(kernels) is _backend.Kernels else kernels)

    earlier = getattr(owner, name)
    if slot == "cpu":
        earlier()  # Loading it later would take its slot back.
    with patch.object(owner, name, lambda: library):
        use(library)
        try:
            yield library
        finally:
            real_gpu = slot == "cuda" and earlier is _backend.cuda_extension
            if not real_gpu or _backend.has_cuda_build():
                use(earlier())


def using_cpu(library):
    return _using("cpu", library, _backend, "cpu_extension")


def using_cuda(library):
    return _using("cuda", library, cuda, "extension")


@contextmanager
def host_as_gpu(on_gpu=lambda tensor: True):
    """CPU tensors take the GPU's path."""
    _host_is_gpu.append(True)
    configure()
    try:
        with patch.object(_backend, "on_gpu", on_gpu):
            yield
    finally:
        _host_is_gpu.pop()
        configure()


@contextmanager
def without_kernels():
    """As on a machine where no device has any."""
    try:
        with patch.object(_backend, "_ready", lambda *args: False):
            configure()
            yield
    finally:
        configure()


@contextmanager
def watching(after):
    """Calls after(name, params) behind each launch of a CPU or Triton kernel."""

    class Watched:
        def __init__(self, library):
            self.library = library

        def __getattr__(self, name):
            def launch(params):
                result = getattr(self.library, name)(params)
                after(name, params)
                return result

            return launch

    triton = _backend._TritonLaunchers()
    _backend.native().use("triton", Watched(triton))
    try:
        with using_cpu(Watched(_backend.cpu_extension())):
            yield
    finally:
        _backend.native().use("triton", triton)
