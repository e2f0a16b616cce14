"""Python processes forked from a fork server, which saves seconds of imports in each."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

import torch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["fork_preload", "torch._dynamo", "sklearn.datasets"])


class ForkedProcess:
    """A process that runs `python ARGUMENTS`, with a subset of the `subprocess.Popen` API."""

    def __init__(self, arguments, environment):
        descriptor, self._log_path = tempfile.mkstemp()
        os.close(descriptor)
        target_arguments = (arguments, environment, self._log_path)
        self._process = _context.Process(target=_run_python, args=target_arguments)
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def kill(self):
        self._process.kill()

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, f"still running after {timeout} s"
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return Path(self._log_path).read_text(), None

    def close(self):
        self.kill(), self.wait(), Path(self._log_path).unlink()


def _run_python(arguments, environment, log_path):
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1), os.dup2(descriptor, 2)
    match arguments:
        case ["-c", code, *script_arguments]:
            sys.argv = ["-c", *script_arguments]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *script_arguments]:
            sys.argv = [module, *script_arguments]
            runpy.run_module(module, run_name="__main__")
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")
