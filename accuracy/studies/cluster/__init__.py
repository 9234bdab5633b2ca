"""Work spread over Dask workers, each of which runs it in a child process that may die.

A crash in the Dask worker itself would be charged to every task that it held, a hang that keeps
the interpreter lock could not be timed, and the threads of one worker would share the global
precision of Arb and mpmath.
"""

from accuracy.studies.cluster.client import Cluster
from accuracy.studies.cluster.keeper import Lost
from accuracy.studies.cluster.sandbox import Sandbox

__all__ = ["Cluster", "Lost", "Sandbox"]
