"""The progress bar of long work."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any


def progress(
    iterable: Iterable[Any] | None = None,
    *,
    total: int | None = None,
    description: str = "",
    unit: str = "it",
    show: bool | None = None,
) -> Any:
    """A tqdm bar that appears after a second, by default only on a terminal or in a notebook."""
    if iterable is not None and find_spec("tqdm") is None:
        return iterable
    in_notebook = "ipykernel" in sys.modules and _has_kernel()
    if show is None:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        show = (in_notebook or on_terminal) and not os.environ.get("TQDM_DISABLE")
    if in_notebook and show:
        from tqdm.auto import tqdm
    else:
        from tqdm import tqdm  # type: ignore[assignment]
    return tqdm(
        iterable,
        total=total,
        desc=description,
        unit=unit,
        unit_scale=total is not None and total >= 10**5,
        disable=not show,
        leave=False,
        delay=1,
    )


def _has_kernel() -> bool:
    from IPython import get_ipython

    return hasattr(get_ipython(), "kernel")
