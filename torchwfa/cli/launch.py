"""Start the other ranks of `trainer=ddp`, or join those that torchrun started.

Only the first rank runs Hydra. It sends the others their work, so they parse nothing and write nothing.
"""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from torchwfa import bars
from torchwfa.cli import own_the_process, plain_messages
from torchwfa.ranks import ALONE, Ranks, SharedError

# The others wait while the first rank searches for the states.
_PATIENCE = timedelta(hours=6)
# Elsewhere its name varies, and Gloo goes by the host's name.
_LOOPBACKS = {"linux": "lo", "darwin": "lo0"}


def from_torchrun() -> Ranks:
    """Other runs under torchrun stay apart, so this takes the very words trainer=ddp."""
    if "trainer=ddp" not in sys.argv or "WORLD_SIZE" not in os.environ:
        return ALONE
    size = int(os.environ["WORLD_SIZE"])
    return Ranks(int(os.environ["RANK"]), size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def leading(devices: int, work: Callable[[Ranks], object]) -> Iterator[Ranks]:
    """The other ranks each call `work`, which must take part in whatever this one shares."""
    with ExitStack() as stack:
        if (ranks := from_torchrun()).size > 1:
            stack.enter_context(_joined(ranks, None))
        elif devices > 1:
            ranks = Ranks(0, devices, devices)
            stack.enter_context(_joined(ranks, stack.enter_context(_followers(ranks))))
        ranks.led(lambda: work)
        yield ranks


def inherited() -> dict[str, str]:
    """The environment for a process that must import what this one can."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def follow(ranks: Ranks, meeting: str | None = None) -> None:
    bars.hide()
    with suppress(SharedError), _joined(ranks, meeting):  # the first rank reports those
        work: Callable[[Ranks], object] = ranks.led(lambda: print)
        work(ranks)


@contextmanager
def _joined(ranks: Ranks, meeting: str | None) -> Iterator[None]:
    """meeting: the file in which the ranks find each other, unless torchrun has told them."""
    backend = (
        "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
    )
    store = None if meeting is None else distributed.FileStore(meeting, ranks.size)  # torch misreads a URL
    distributed.init_process_group(backend, None, _PATIENCE, ranks.size, ranks.rank, store)
    try:
        yield
    finally:
        distributed.destroy_process_group()


@contextmanager
def _followers(ranks: Ranks) -> Iterator[str]:
    """They meet in a file, talk on the loopback, and share this process's threads."""
    threads = torch.get_num_threads()
    own = max(1, threads // ranks.size)
    with tempfile.TemporaryDirectory() as folder, _on_the_loopback():
        meeting = str(Path(folder, "meeting"))
        variables = inherited() | {"OMP_NUM_THREADS": str(own)}
        others = [
            subprocess.Popen(
                [sys.executable, "-m", __name__, str(rank), str(ranks.size), meeting],
                env=variables | {"RANK": str(rank)},
                stdin=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the first rank to handle
            )
            for rank in range(1, ranks.size)
        ]
        torch.set_num_threads(own)
        try:
            yield meeting
        except RuntimeError as error:
            for rank, other in enumerate(others, start=1):
                with suppress(subprocess.TimeoutExpired):
                    if status := other.wait(1):
                        raise ChildProcessError(f"rank {rank} stopped with status {status}") from error
            raise
        finally:
            torch.set_num_threads(threads)
            for other in others:
                other.kill()
                other.communicate()


@contextmanager
def _on_the_loopback() -> Iterator[None]:
    name = "GLOO_SOCKET_IFNAME"
    if added := name not in os.environ and sys.platform in _LOOPBACKS:
        os.environ[name] = _LOOPBACKS[sys.platform]
    try:
        yield
    finally:
        if added:
            del os.environ[name]


def _end_with_the_first_rank() -> None:
    """However that dies, its end of the pipe closes."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_first_rank, daemon=True).start()
    own_the_process()
    with plain_messages():
        follow(Ranks(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[2])), sys.argv[3])
