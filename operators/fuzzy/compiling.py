"""Kernel options that halve compile time. These kernels allocate nothing, so they count no references.

numba compiles a helper again for each Python integer constant that it is passed, so such constants are NumPy's.
"""

import functools

from operators.jit import kernel

entry = functools.partial(kernel, _nrt=False, no_cfunc_wrapper=True)

# Only for calls from other kernels. Its code is cached within theirs.
helper = functools.partial(entry, no_cpython_wrapper=True, cache=False)
