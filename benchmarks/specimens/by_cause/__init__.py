"""More faulty kernels, several ways of making each cause."""

from benchmarks.specimens.by_cause import formats, formulas, slips, tiles

KERNELS = [*formats.KERNELS, *formulas.KERNELS, *slips.KERNELS, *tiles.KERNELS]
