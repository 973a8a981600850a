import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest

from streamcell.stream import jit, jit_compilers

HELPER = "from streamcell.stream.jit import kernel\n@kernel()\ndef helper():\n    return {}\n"
CALLER = "from streamcell.operators.helper import helper\n" + HELPER.replace(
    "def helper", "def caller"
).format("helper()")


@pytest.fixture
def call(tmp_path):
    """Runs a kernel that calls a helper in another file. Gives its result, and whether it came from the cache."""
    package = tmp_path / "streamcell" / "operators"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package.parent / "stream").mkdir()
    for module in (jit, jit_compilers):
        shutil.copy(module.__file__, package.parent / "stream")
    (package / "__init__.py").touch()
    (package / "caller.py").write_text(CALLER)

    def run(helper_returns, cache=tmp_path / "cache"):
        if (
            not (package / "helper.py").exists()
            or str(helper_returns) not in (package / "helper.py").read_text()
        ):
            (package / "helper.py").write_text(HELPER.format(helper_returns))
        program = (
            "from streamcell.operators.caller import caller; print(caller(), len(caller.stats.cache_hits))"
        )
        environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
        return subprocess.check_output(
            [sys.executable, "-Bc", program], cwd=tmp_path, env=environment, text=True
        ).split()

    return run


def test_a_changed_helper_is_never_run_from_the_cache(call):
    assert [call(1), call(1), call(2)] == [["1", "0"], ["1", "1"], ["2", "0"]]


def test_kernels_run_where_no_cache_can_be_written(call):
    assert call(1, cache=f"{os.devnull}/cache") == ["1", "0"]


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
def test_a_cache_file_that_a_power_cut_emptied_is_made_again(call, tmp_path, ending):
    call(1)
    emptied = [path.write_bytes(b"") for path in (tmp_path / "cache").rglob(f"*.{ending}")]
    assert emptied
    assert [call(1), call(1)] == [["1", "0"], ["1", "1"]]


def test_kernels_that_threads_define_at_once_each_get_their_own_cache():
    def define(module):
        def nothing():
            pass

        nothing.__module__ = module
        return jit.kernel()(nothing).stats.cache_path

    modules, before = ["streamcell.stream.cpus", "streamcell.stream.durations"] * 100, numba.config.CACHE_DIR
    alone = list(map(define, modules))
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(define, modules)) == alone
    assert alone[0] != alone[1]
    assert before == numba.config.CACHE_DIR
