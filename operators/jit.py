"""The decorators' former place, until the last kernel imports them from `streamcell.stream.jit`."""

from streamcell.stream.jit import inlined, inner, kernel, lean

__all__ = ["inlined", "inner", "kernel", "lean"]
