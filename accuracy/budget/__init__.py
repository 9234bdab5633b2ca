"""The error that a sound implementation of a program may have. docs/verdicts.md has the model."""

from accuracy.budget.allowance import Allowance, Budget
from accuracy.budget.amplifier import Amplifier

__all__ = ["Allowance", "Amplifier", "Budget"]
