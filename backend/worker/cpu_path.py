"""Float32 on an optimised BLAS, for Linux without a GPU.

The mlx wheel for Linux calls the unoptimised reference BLAS, and only for float32. The
OpenBLAS inside opencv-python, which the engine depends on, takes its place when it is
loaded first with global symbols.
"""

import ctypes
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from .hooks import Function, Setup, Unavailable, wrap

KERNEL_SOURCE = Path(__file__).with_name("few_rows.c")


def preload(native_folder: str) -> dict[str, Any]:
    """Call before mlx is imported. Returns what was loaded, or why nothing was."""
    try:
        path = _find_openblas()
        # Two pools of threads share the cores, so neither may spin for long when idle.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
        for needed in ("libquadmath*", "libgfortran*"):  # some wheels do not say where these are
            for library in path.parent.glob(needed):
                ctypes.CDLL(str(library))
        blas = ctypes.CDLL(str(path))
    except (Unavailable, OSError) as error:
        return {"active": False, "reason": str(error)}
    loaded: dict[str, Any] = {"active": True, "blas": path.name, "decode_kernel": True}
    try:
        kernel = ctypes.CDLL(str(_build_kernel(Path(native_folder))), ctypes.RTLD_GLOBAL)
        kernel.use_blas(blas.cblas_sgemm, blas.cblas_sgemv)
    except (Unavailable, OSError) as error:
        loaded |= {
            "decode_kernel": False,
            "reason": f"Decoding is slower than it could be. {error}",
        }
    ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    return loaded


def install(setup: Setup, loaded: dict[str, Any]) -> None:
    import mlx.core as mx
    import mlx.nn as nn

    facts = setup.facts["cpu_path"] = {**loaded, "float32": False, "device": "CPU"}
    if mx.default_device() != mx.cpu:
        facts |= {"active": False, "device": "GPU", "reason": "The model runs on the GPU."}
    if not facts["active"]:
        if setup.settings["cpu_float32"]:
            setup.notes["cpu_float32"] = facts["reason"]
        return
    if not setup.settings["cpu_float32"]:
        facts["reason"] = "cpu_float32 is off, and the optimised BLAS serves float32 only."
        return
    facts["float32"] = True

    @wrap(nn.Module, "load_weights")
    def load_as_float32(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        self.set_dtype(mx.float32)
        return result

    # Each converted tensor leaves its 16-bit source in MLX's buffer cache, which has no use.
    mx.set_cache_limit(64 * 1024 * 1024)


def _find_openblas() -> Path:
    if platform.system() != "Linux":
        raise Unavailable("It is for Linux without a GPU.")
    spec = importlib.util.find_spec("cv2")
    if spec and spec.origin:
        for path in sorted(Path(spec.origin).parent.parent.glob("opencv*.libs/libopenblas*")):
            return path
    raise Unavailable(f"No OpenBLAS came with opencv-python in {sys.prefix}.")


def _build_kernel(folder: Path) -> Path:
    """Compiled once for each kind of processor, since a home can move between machines."""
    cpu = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in cpu if line.startswith(("flags", "Features"))), "")
    digest = hashlib.sha256(KERNEL_SOURCE.read_bytes() + features.encode()).hexdigest()[:16]
    library = folder / f"few_rows-{digest}.so"
    if library.exists():
        return library
    if not (compiler := shutil.which("cc")):
        raise Unavailable("Install a C compiler (cc) and reload to build the decode kernel.")
    partial = library.with_suffix(f".{os.getpid()}")
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    built = subprocess.run(
        [compiler, *flags, str(KERNEL_SOURCE), "-o", str(partial)], capture_output=True, text=True
    )
    if built.returncode:
        raise Unavailable(f"The decode kernel did not compile: {built.stderr.strip()[-300:]}")
    return partial.replace(library)
