"""Triton kernels, one family a file, each beside the function that chooses its tiles and launches it.

A grid depends on shapes alone, and whatever changes from step to step is read on the device. Row counts and the
step's input buffers are listed in `do_not_specialize`, so only the choice of a tile can cause a new compilation.
Offsets are widened to 64 bits before they are multiplied by a stride.
"""
