"""Positions, widths, sizes and counts from pictures."""
