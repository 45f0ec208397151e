"""The functions of kernels.c, which is compiled for this processor when it is first needed."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path

from branchwise.files import fingerprint
from branchwise.progress import notice

SOURCE = Path(__file__).with_name("kernels.c")
FLAGS = ["-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-shared", "-fPIC"]
ARGUMENTS = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}
SIGNATURES = {
    "rms_norm": "pppiif",
    "swiglu": "ppii",
    "rotate": "pppiiii",
    "quantise": "pppiii",
    "multiply": "ppppiii",  # only with AVX2
    "rescale": "ppppii",
    "attend": "ppppppiiiiiiiiff",
}


@functools.cache
def library() -> ctypes.CDLL | None:
    """None, after one notice, where it cannot be built."""
    abilities = dict(torch.cpu.get_capabilities())
    flags = FLAGS + ["-mprefer-vector-width=512"] * bool(abilities.get("avx512_f"))
    command = [*shlex.split(os.environ.get("CC") or "cc"), *flags]
    # Machines with different processors may share a home folder.
    built = user_cache_path("branchwise") / f"kernels-{fingerprint(SOURCE, command, abilities)}.so"
    try:
        if not _is_whole(built):
            built.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=built.parent) as folder:
                command += [str(SOURCE), "-o", str(fresh := Path(folder, built.name)), "-lm"]
                subprocess.run(command, check=True, capture_output=True)
                fresh.write_bytes((code := fresh.read_bytes()) + hashlib.sha256(code).digest())
                fresh.replace(built)
        loaded = ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError) as error:
        said = getattr(error, "stderr", b"").decode(errors="replace").partition("\n")[0] or error
        notice(f"with a C compiler that has OpenMP, models would run faster on this CPU ({said})")
        return None
    for name, signature in SIGNATURES.items():
        if hasattr(loaded, name):
            getattr(loaded, name).argtypes = [ARGUMENTS[letter] for letter in signature]
    return loaded


def _is_whole(built: Path) -> bool:
    """Whether it ends with its own hash. Loading a damaged library would end the process."""
    stored = built.read_bytes() if built.is_file() else b""
    return hashlib.sha256(stored[:-32]).digest() == stored[-32:]


def call(name: str, *arguments: torch.Tensor | float | None) -> Any:
    """Nothing checks the tensors' types and shapes."""
    plain = [one.data_ptr() if isinstance(one, torch.Tensor) else one for one in arguments]
    return getattr(library(), name)(*plain)
