"""Load OpenBLAS and our decode kernel ahead of mlx.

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

from ..hooks import Unavailable
from ..messages import Message
from ..wire import CpuPath

KERNEL_SOURCE = Path(__file__).with_name("few_rows.c")


def preload(native_folder: str) -> CpuPath:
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
        return CpuPath(active=False, reason=Message.quote(error))
    shortfall = None
    try:
        kernel = ctypes.CDLL(str(_build_kernel(Path(native_folder))), ctypes.RTLD_GLOBAL)
        kernel.use_blas(blas.cblas_sgemm, blas.cblas_sgemv)
    except (Unavailable, OSError) as error:
        shortfall = Message("Decoding is slower than it could be. {cause}", cause=error)
    ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    return CpuPath(active=True, reason=shortfall, blas=path.name, decode_kernel=shortfall is None)


def _find_openblas() -> Path:
    if platform.system() != "Linux":
        raise Unavailable(Message("It is for Linux without a GPU."))
    spec = importlib.util.find_spec("cv2")
    if spec and spec.origin:
        for path in sorted(Path(spec.origin).parent.parent.glob("opencv*.libs/libopenblas*")):
            return path
    raise Unavailable(
        Message("No OpenBLAS came with opencv-python in {prefix}.", prefix=sys.prefix)
    )


def _build_kernel(folder: Path) -> Path:
    """Compiled once for each kind of processor, since a home can move between machines."""
    cpu = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in cpu if line.startswith(("flags", "Features"))), "")
    digest = hashlib.sha256(KERNEL_SOURCE.read_bytes() + features.encode()).hexdigest()[:16]
    library = folder / f"few_rows-{digest}.so"
    if library.exists():
        return library
    compiler = shutil.which("cc")
    if compiler is None:
        raise Unavailable(
            Message("Install a C compiler (cc) and reload to build the decode kernel.")
        )
    partial = library.with_suffix(f".{os.getpid()}")
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    built = subprocess.run(
        [compiler, *flags, str(KERNEL_SOURCE), "-o", str(partial)], capture_output=True, text=True
    )
    if built.returncode:
        raise Unavailable(
            Message(
                "The decode kernel did not compile: {output}", output=built.stderr.strip()[-300:]
            )
        )
    return partial.replace(library)
