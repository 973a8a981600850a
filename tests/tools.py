"""Outside programs that some tests need, and that `.ci/run` installs."""

import os
import shutil
from pathlib import Path

import pytest

INSTALLED = Path.home() / ".cache/streamcell/tools/bin"


def need(program):
    """The program's path. Without it the test is skipped, or fails in CI."""
    if path := shutil.which(program) or shutil.which(program, path=INSTALLED):
        return path
    leave_out = pytest.fail if os.environ.get("CI") else pytest.skip
    return leave_out(f"{program} is not installed; .ci/run installs it")
