"""Settings for a process that is ours alone: a stage, or the command line."""

import atexit
import ctypes
import gc
import os
import platform
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
KEPT_FREE, MOST_MAPPINGS = 256 << 20, 65536  # the second is glibc's default
PR_SET_PDEATHSIG = 1  # from Linux's prctl.h
CUDA_NOT_INITIALISED = 3  # from cuda.h


def silence_telemetry() -> None:
    """Our libraries call their makers, unless they are told not to before they are imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    # On a GPU, transformers would download kernels from the Hub and run them, or fail offline.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    os.environ.setdefault("GX_ANALYTICS_ENABLED", "false")
    os.environ.setdefault("DVC_NO_ANALYTICS", "1")
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


def tune_process() -> None:
    """Call it before the first tensor is made."""
    silence_telemetry()
    # Imports and trees make millions of objects that stay, so most collections are wasted.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Idle OpenMP threads spin so long that two processes on the same cores all but stop.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # So do those of numpy's OpenBLAS, against torch's. Elsewhere torch itself is built on it.
    if platform.machine() == "x86_64":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Attention reads the prefix cache all over, and with small pages waits on address lookups.
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # glibc would hand each freed tensor back to the kernel, and fault the next one in again.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, KEPT_FREE)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)


@contextmanager
def keeping_free_memory() -> Iterator[None]:
    """For training, whose every step frees all its activations, and needs as much again."""
    mallopt = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda *_: 0
    mallopt(M_TRIM_THRESHOLD, -1)
    mallopt(M_MMAP_MAX, 0)
    try:
        yield
    finally:
        mallopt(M_TRIM_THRESHOLD, KEPT_FREE)
        mallopt(M_MMAP_MAX, MOST_MAPPINGS)
        return_free_memory()


@contextmanager
def without_collections() -> Iterator[None]:
    """For importing torch and transformers, whose many objects all stay."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def return_free_memory() -> None:
    """Give the system back what was freed in the middle of the heap, which glibc would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def die_with(parent: int) -> None:
    """In a child that the parent's main thread started: be sent SIGTERM when the parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent:  # it has ended already
        os._exit(1)


def has_started_cuda() -> bool:
    """If so, no fork of this process can use a GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:  # nothing has loaded it
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_NOT_INITIALISED)


def visible_devices() -> list[str]:
    """The GPUs, found without torch, after which a process could not fork."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if found.returncode else found.stdout.split()
