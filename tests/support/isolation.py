"""A pytest plugin under which a kernel that faults or hangs costs only its own test.

`make gpu` runs it with xdist, which replaces a worker that ends. Failures are printed as they come,
since a run that is cut short prints no summary, and the core cases run first.
"""

import faulthandler
import os
import signal
import sys

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--test-seconds", type=float, default=100, help="end a test that takes longer")


def pytest_configure(config):
    config.pluginmanager.register(Isolation(config))
    if not hasattr(config, "workerinput"):
        signal.signal(signal.SIGINT, interrupt_once)


def interrupt_once(*_):
    """`timeout` signals a process and then its group. The second would cut the summary short."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def context_is_lost():
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


class Isolation:
    def __init__(self, config):
        self.config = config
        self.stderr = os.dup(sys.__stderr__.fileno())  # Tests capture the original.

    def pytest_collection_modifyitems(self, items):
        # The persistent kernels' schedules, then the other core cases.
        items.sort(key=lambda t: ("schedules" not in t.name, not t.get_closest_marker("core")))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        # A watchdog thread, because no Python runs while the driver waits for a kernel.
        seconds = self.config.getoption("test_seconds")
        faulthandler.dump_traceback_later(seconds, exit=True, file=self.stderr)
        try:
            result = yield
            if context_is_lost():
                os._exit(1)  # xdist blames the test that has just run.
            return result
        finally:
            faulthandler.cancel_dump_traceback_later()

    def pytest_runtest_logreport(self, report):
        if report.failed and not hasattr(self.config, "workerinput"):
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_line(f"\nFAILED {report.nodeid}\n{report.longreprtext[-3000:]}")
            terminal.flush()
