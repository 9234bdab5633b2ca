"""Running one notebook with papermill.

A run takes text and returns text and bytes, so it works on a worker that shares no disk.
"""

from __future__ import annotations

import logging
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from accuracy.display.notebook import DATA_FOLDER, Finding, _take_findings
from accuracy.display.reports.plan import Job
from accuracy.errors import describe
from accuracy.version import __version__

# A socket's whole path may have about 100 bytes.
_LONGEST_SOCKET_FOLDER = 60


@dataclass(frozen=True)
class Execution:
    """What a run left: the notebook as far as it got, its data, findings and any error."""

    notebook: str
    error: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    seconds: float = 0.0
    environment: str = ""
    findings: tuple[Finding, ...] = ()


def execute(job: Job, timeout: int | None = None) -> Execution:
    """Run the job in a fresh kernel. `timeout` is the limit for each cell, in seconds."""
    start = time.monotonic()
    is_deep = (
        os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER
    )
    with (
        tempfile.TemporaryDirectory(prefix="accuracy-") as name,
        tempfile.TemporaryDirectory(prefix="accuracy-", dir="/tmp" if is_deep else None) as sockets,
    ):
        scratch = Path(name)
        path, data = scratch / "report.ipynb", scratch / "data"
        data.mkdir()
        path.write_text(without_outputs(job.notebook.text), encoding="utf-8")
        # A progress bar would stay in the page as a dead widget.
        variables = {DATA_FOLDER: str(data), "TQDM_DISABLE": "1"}
        error = _run(job, path, _kernel_manager(Path(sockets), variables), timeout)
        node = nbformat.read(path, as_version=4)
        findings = _take_findings(data)
        files = {each.name: each.read_bytes() for each in sorted(data.iterdir()) if each.is_file()}
    node.metadata.setdefault("papermill", {}).update(
        input_path=job.notebook.path.name, output_path=f"{job.name}.ipynb"
    )
    environment = (
        f"accuracy {__version__}, torch {version('torch')}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}"
    )
    error, seconds = error or _early_exit(node), time.monotonic() - start
    return Execution(nbformat.v4.writes(node), error, files, seconds, environment, findings)


def without_outputs(notebook: str) -> str:
    """The notebook as if it had never run, so that no old result can pass for a new one."""
    node = nbformat.v4.reads(notebook)
    for cell in node.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    return nbformat.v4.writes(node)


def _run(job: Job, path: Path, manager: type, timeout: int | None) -> str | None:
    logger = logging.getLogger("papermill")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # Whatever it would log is in the report.
    try:
        papermill.execute_notebook(
            path,
            path,
            parameters=job.parameters,
            kernel_name="python3",
            language="python",
            progress_bar=False,
            request_save_on_cell_execute=True,
            start_timeout=300,
            execution_timeout=timeout,
            kernel_manager_class=manager,
            resources={"metadata": {"path": str(job.folder) if job.folder.is_dir() else None}},
        )
    except papermill.PapermillExecutionError as error:
        return f"{error.ename}: {error.evalue}".strip().splitlines()[0]
    except CellTimeoutError:
        return f"a cell ran for more than {timeout} s"
    except DeadKernelError:
        return "the kernel died: it crashed, ran out of memory or was told to exit"
    except Exception as error:
        return describe(error)
    finally:
        logger.setLevel(level)
    return None


def _early_exit(node: nbformat.NotebookNode) -> str | None:
    """papermill stops at `sys.exit(0)` and reports success, whatever was still to run."""
    cells = [cell for cell in node.cells if cell.cell_type == "code" and cell.source.strip()]
    for number, cell in enumerate(cells[:-1], 1):
        if cell.metadata.get("papermill", {}).get("exception"):
            left = len(cells) - number
            return f"it stopped early at sys.exit: {left} code cell{'s' * (left > 1)} did not run"
    return None


def _kernel_manager(sockets: Path, environment: dict[str, str]) -> type:
    """A manager whose kernel is this very Python, whatever `python3` means to Jupyter here."""
    launcher = ["-m", "ipykernel_launcher"]
    if os.name == "posix":
        launcher = ["-P", str(Path(__file__).with_name("kernel.py")), str(sockets / "forks")]
    spec = KernelSpec(
        argv=[sys.executable, *launcher, "-f", "{connection_file}"],
        language="python",
        env={"MPLBACKEND": "module://matplotlib_inline.backend_inline"},
    )

    class OwnPython(AsyncKernelManager):
        @property
        def kernel_spec(self) -> KernelSpec:
            return spec

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            if os.name == "posix":
                self.transport, self.ip = "ipc", str(sockets / "kernel")
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            await super().start_kernel(**options, **quiet, env=os.environ | environment)

    return OwnPython
