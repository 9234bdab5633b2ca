"""Checks of solutions in KernelBench's format, one at a time or by the folder."""
