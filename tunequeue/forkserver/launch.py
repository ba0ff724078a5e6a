"""Starting a fork server. This imports little, so that a worker can do it before its own imports."""

import contextlib
import functools
import os
import socket
import subprocess
import sys

from tunequeue.forkserver.protocol import THREAD_VARIABLES
from tunequeue.util import processes

# Frameworks that find these take the trial for one rank of the batch job that started the worker.
_LAUNCHER_PREFIXES = ("SLURM_", "PMI_", "PMIX_", "OMPI_COMM_", "LSB_", "JSM_", "TORCHELASTIC_")
_LAUNCHER_VARIABLES = {
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "ROLE_RANK", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
}


def server_environment(chosen: dict[str, str]) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_LAUNCHER_PREFIXES) and name not in _LAUNCHER_VARIABLES
    }
    return {
        # Left alone, TensorFlow and JAX take most of each card that they see, also on being imported.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        **inherited,
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that asking for CUDA does not start it
        **chosen,
        **dict.fromkeys(THREAD_VARIABLES, "1"),  # a pool of threads started before a fork hangs the child
        processes.OWNER_VARIABLE: processes.own_mark(),
    }


class Launch:
    """A fork server that imports Optuna, and then waits for its order."""

    def __init__(self, chosen: dict[str, str]) -> None:
        self.environment = server_environment(chosen)
        self.socket, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self.socket)
            self.output, writer = os.pipe()
            on_failure.callback(os.close, self.output)
            self._start(theirs, writer)
            on_failure.pop_all()

    def _start(self, theirs: socket.socket, writer: int) -> None:
        with open(writer, "wb") as output:
            # Collecting garbage during imports finds little, and slows them by a tenth.
            start = "import gc; gc.disable(); from tunequeue.forkserver.server import main; main()"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", start, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=self.environment,
                start_new_session=True,
            )

    def discard(self) -> None:
        self.process.kill()
        self.process.wait()
        self.socket.close()
        os.close(self.output)


@functools.cache
def early() -> Launch:
    """For a script's own worker: its script is about to submit, and the two can import side by side."""
    return Launch({})
