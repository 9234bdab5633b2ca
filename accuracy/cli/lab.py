"""`accuracy lab`."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from accuracy.cli._output import print_text
from accuracy.errors import AccuracyError


def command(
    folder: Annotated[
        Path, typer.Argument(help="Where your copy of the notebooks is kept.")
    ] = Path("accuracy-notebooks"),
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Default: the first free one from 8888.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open a browser.")] = True,
) -> None:
    """Open JupyterLab on your own copy of the notebooks.

    Missing notebooks are copied into the folder; those already there are never overwritten. The
    server listens on localhost and asks for its token.
    """
    from accuracy.display.reports.catalog import bundled_folder

    if folder.exists() and not folder.is_dir():
        raise AccuracyError(f"{folder} is a file; give a folder for the notebooks")
    folder.mkdir(parents=True, exist_ok=True)
    for source in bundled_folder().iterdir():
        if source.is_file() and source.name[0] != "." and not (folder / source.name).exists():
            # Not copy(): an installed file may be read-only.
            shutil.copyfile(source, folder / source.name)
    print_text(f"Your notebooks are in {folder.resolve()}")

    arguments = [
        *(sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1"),
        f"--ServerApp.root_dir={folder.resolve()}",
        "--LabApp.default_url=/lab/tree/01-start.ipynb",
        # By default a widget's upload of over 10 MB closes the connection, without a word.
        f"--ServerApp.tornado_settings={{'websocket_max_message_size': {500 * 2**20}}}",
        "--allow-root",  # Containers have no other user.
        *([f"--port={port}", "--ServerApp.port_retries=0"] if port else []),
        *([] if browser else ["--no-browser"]),
    ]
    # This environment's kernel comes before a `python3` that the user installed for another.
    environment = os.environ | {"JUPYTER_PREFER_ENV_PATH": "1"}
    if os.name == "posix":
        os.execve(sys.executable, arguments, environment)  # so that signals reach the server
    raise typer.Exit(subprocess.call(arguments, env=environment))
