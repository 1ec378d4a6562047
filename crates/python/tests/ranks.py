"""Runs a test's body in forked processes, which spares each the import of PyTorch."""

import multiprocessing.connection
import os
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Only a hang takes this long.
LIMIT = 240


def in_processes(size, body, statuses=None):
    """Calls `body(rank)`, and expects these statuses. The first that is wrong ends the rest."""
    statuses, deadline = statuses or [0] * size, time.monotonic() + LIMIT
    processes = [multiprocessing.get_context("fork").Process(target=body, args=[rank]) for rank in range(size)]
    try:
        for process in processes:
            process.start()
        while running := [process.sentinel for process in processes if process.exitcode is None]:
            assert multiprocessing.connection.wait(running, max(deadline - time.monotonic(), 0)), "it hung"
            assert all(process.exitcode in (None, status) for process, status in zip(processes, statuses))
        assert [process.exitcode for process in processes] == statuses
    finally:
        for process in processes:
            process.kill()
            process.join()


def in_group(size, body, statuses=None, timeout=120):
    """The same, within a default group of the backend."""
    with tempfile.TemporaryDirectory() as folder:

        def run(rank):
            if torch.cuda.device_count():
                torch.cuda.set_device(rank % torch.cuda.device_count())
            dist.init_process_group("tutti", f"file://{folder}/store", timedelta(seconds=timeout), size, rank)
            body(rank)
            dist.destroy_process_group()

        in_processes(size, run, statuses)


def wait_until(holds, what):
    deadline = time.monotonic() + LIMIT / 4
    while not holds():
        assert time.monotonic() < deadline, f"it never became true that {what}"
        time.sleep(0.01)


def values(seed, *shape, dtype=torch.float32, device="cpu"):
    """Whole numbers that differ by seed and index, and are small enough for any order of sums and products."""
    numbers = torch.randint(0, 4, (2, *shape), generator=torch.Generator().manual_seed(seed))
    return (torch.complex(*numbers.float()) if dtype.is_complex else numbers[0]).to(dtype).to(device)
