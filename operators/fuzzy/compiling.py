"""What keeps the kernels quick to compile. They allocate nothing, so they count no references."""

import functools
from typing import Any

import numpy as np

from operators.jit import kernel

entry = functools.partial(kernel, _nrt=False, no_cfunc_wrapper=True)

# Only for calls from other kernels. Its code is cached within theirs.
helper = functools.partial(entry, no_cpython_wrapper=True, cache=False)

# numba compiles a helper anew for each Python integer constant that it is passed, but not for NumPy's.
constant: Any = np.intp
FIRST = constant(0)
