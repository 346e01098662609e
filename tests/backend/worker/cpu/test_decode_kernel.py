"""The C kernel against exact arithmetic, on several threads: other tests run it on one."""

import multiprocessing
import platform
import shutil

import pytest

from mlx_console.backend.worker.cpu import libraries
from support.products import errors
from support.running import threads

pytestmark = pytest.mark.skipif(
    platform.system() != "Linux" or not shutil.which("cc"), reason="it needs Linux and cc"
)


def test_products_are_right_and_do_not_depend_on_the_number_of_rows(tmp_path, monkeypatch):
    for name, value in threads(3).items():
        monkeypatch.setenv(name, value)
    # A fresh process, since the kernel must be loaded before mlx is.
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        assert fresh.apply(libraries.preload, [str(tmp_path)]).decode_kernel
        for rows in (1, 2, 3, 4, 5, 32, 33):
            for columns, depth in ((3, 8), (4, 8), (131, 64), (130, 60), (2050, 576)):
                found = fresh.apply(errors, [rows, columns, depth])
                assert found["transposed"] < 1e-3 and found["plain"] < 1e-3, (rows, columns, depth)
                if rows <= 32 and columns >= 4 and depth % 8 == 0:  # the rest goes to OpenBLAS
                    assert found["against_one_row"] == 0, (rows, columns, depth)
