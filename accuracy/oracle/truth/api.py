"""`precise`, and the choice of oracle."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.oracle.program import Program
from accuracy.oracle.recording.arrays import takes_arrays
from accuracy.oracle.recording.casts import check_casts
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.recording.result import Recording, restructure
from accuracy.oracle.settings import plain_settings
from accuracy.oracle.tiles.tiling import Tiling
from accuracy.oracle.truth.branches import with_true_branches
from accuracy.oracle.truth.formula import by_formula
from accuracy.oracle.truth.rerun import by_rerun
from accuracy.oracle.truth.result import Precise
from accuracy.oracle.truth.settling import by_rules
from accuracy.oracle.truth.solver import Solver
from accuracy.oracle.truth.tiled import Truth

Oracle = str | Callable[..., Any]


@takes_arrays
def precise(
    fn: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    oracle: Oracle = "auto",
    casts: str = "auto",
) -> Any:
    """The value of `fn(*inputs, **kwargs)` in real arithmetic: a `Precise` for each tensor.

    `oracle` is "auto" (proved bounds wherever they can be had), "mpmath", "float64" (an unchecked
    rerun) or an elementwise function of mpmath numbers. A cast between float types inside `fn` is
    part of the mathematics if it is to eight bits or fewer, or if `fn` computes its rounding
    error. `casts="keep"` makes that so of every cast, and `casts="ignore"` of none.

    >>> import torch
    >>> p = precise(torch.special.ndtr, torch.tensor(-30.0, dtype=torch.float64))
    >>> p.value.item(), p.status
    (4.906713927148187e-198, 'bounded')
    """
    check_options(oracle, casts)
    program = record(fn, inputs, kwargs, casts, quick=True, writes=False)
    return restructure(program.result, settle(program, oracle))


def check_options(oracle: Oracle, casts: str = "auto") -> None:
    if not callable(oracle) and oracle not in ("auto", "mpmath", "float64"):
        raise AccuracyError(
            f'oracle must be "auto", "mpmath", "float64" or a function of mpmath numbers, '
            f"not {oracle!r}"
        )
    check_casts(casts)


def settle(
    program: Program,
    oracle: Oracle = "auto",
    *,
    measured: Sequence[Sequence[Tensor]] = (),
    inputs: Sequence[Tensor] | None = None,
    escalate: bool = False,
) -> list[Precise]:
    """The precise value of each output, flat.

    `measured` holds the outputs that will be scored: where all are far off, a wider radius will
    do. `inputs` replace the recorded ones, in any common shape if the program is elementwise.
    `escalate` sends every element that is not exact through Arb.
    """
    check_options(oracle)
    if oracle == "float64":
        return by_rerun(program, inputs)
    if callable(oracle):
        assert isinstance(program, Recording)  # a formula takes fn's arguments
        with plain_settings():
            return by_formula(program, oracle, inputs)
    if inputs is None:
        return truth_of(program, oracle, measured, escalate=escalate).whole()
    with plain_settings():
        solver = Solver(with_true_branches(program, settle), oracle == "mpmath", inputs)
        return by_rules(solver, measured, escalate=escalate)


def truth_of(
    program: Program,
    oracle: Oracle,
    measured: Sequence[Sequence[Tensor]],
    *,
    escalate: bool = False,
) -> Truth:
    """`settle`, for those who take the results tile by tile."""
    if oracle == "float64" or callable(oracle):
        return Truth(Tiling(program), given=settle(program, oracle))
    with plain_settings():
        tiling = Tiling(with_true_branches(program, settle))
    return Truth(tiling, measured, use_mpmath=oracle == "mpmath", escalate=escalate)
