"""Where in the user's code an operator was called."""

from __future__ import annotations

import os
import sys
from types import CodeType, FrameType

import torch

from accuracy import internals

_PACKAGE = os.path.dirname(internals.__path__[0])
_OURS = ("internals", "oracle", "backends", "pytest_plugin")
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    *(os.path.join(_PACKAGE, layer) + os.sep for layer in _OURS),
)
_MODULES = os.path.join(_LIBRARIES[0], "nn", "modules") + os.sep
_OPTIMIZERS = tuple(os.path.join(_LIBRARIES[0], x) + os.sep for x in ("optim", "amp"))
_MODES = (os.path.dirname(__file__), os.path.join(_LIBRARIES[0], "utils"))
_FORMULAS = {os.path.join(_LIBRARIES[0], x) + os.sep: x for x in ("distributions", "signal")}


def _readable(filename: str) -> str:
    """A notebook cell runs from a temporary file; users know it as "In[4]"."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label = shell.compile.format_code_name(filename) if shell else None
    return label[1] if label else filename


class Provenance:
    """Reads the stack of calls made since it was created."""

    def __init__(self, top: FrameType) -> None:
        self._top = id(top)  # the frame itself would keep every caller's tensors in a cycle
        self._paths: dict[int, str] = {}
        #: The outermost modules that ran.
        self.roots: list[torch.nn.Module] = []

    def _frames(self) -> list[FrameType]:
        frames = []
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and id(frame) != self._top:
            frames.append(frame)
            frame = frame.f_back
        return frames

    def locate(self) -> tuple[str, str]:
        """The innermost line outside torch (or else in a built-in module), and the module path."""
        frames = self._frames()
        own = [frame for frame in frames if not frame.f_code.co_filename.startswith(_LIBRARIES)]
        built_in = [frame for frame in frames if frame.f_code.co_filename.startswith(_MODULES)]
        source = next(
            (f"{_readable(x.f_code.co_filename)}:{x.f_lineno}" for x in (*own, *built_in)), ""
        )
        calls = [frame for frame in built_in if internals.is_module_call(frame)]
        if not calls:
            return source, ""
        root, inner = calls[-1].f_locals["self"], calls[0].f_locals["self"]
        if id(root) not in self._paths:
            self.roots.append(root)
            self._paths.update({id(part): path for path, part in root.named_modules()})
        return source, self._paths.get(id(inner), "")

    def package(self) -> str:
        """The caller's part of torch, if it is one of those that state formulas in Python."""
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
            for folder, name in _FORMULAS.items():
                if frame.f_code.co_filename.startswith(folder):
                    return name
            frame = frame.f_back
        return ""

    def in_optimizer(self) -> bool:
        """Whether the caller is a part of torch's optimizers or scaler that another part called."""
        files = [frame.f_code.co_filename for frame in self._frames()]
        outer = [name for name in files if not name.startswith(_MODES)][:2]
        return len(outer) == 2 and all(name.startswith(_OPTIMIZERS) for name in outer)

    def literals(self) -> list[float]:
        """The numbers written out in the innermost function of the user's."""
        codes: list[CodeType] = [
            x.f_code for x in self._frames() if not x.f_code.co_filename.startswith(_LIBRARIES)
        ]
        return [x for code in codes[:1] for x in code.co_consts if isinstance(x, int | float)]
