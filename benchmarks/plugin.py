"""What `pytest --accuracy` adds to passing tests: `python benchmarks/plugin.py`.

One run switches the plugin on and off from test to test, so that both sides meet the same
machine. The exit status is 1 if a small test of a kernel costs 2% more.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from accuracy.tables import text_table

LIMIT = 1.02
TESTS = """
import pytest, torch, torch.nn.functional as F

@pytest.fixture
def x():
    return torch.randn(128, 512)

@pytest.mark.parametrize("case", range(1000))
def test_of_a_small_kernel(x, case):
    centred = x - x.mean(-1, keepdim=True)
    normed = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)
    torch.testing.assert_close(normed, F.layer_norm(x, (512,)))

@pytest.mark.parametrize("case", range(1000))
def test_that_does_nothing(case):
    pass
"""


class Alternation:
    def __init__(self) -> None:
        self.seconds: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        self.plugins: dict[str, Any] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> Generator[None, Any, Any]:
        manager, on = item.config.pluginmanager, item.callspec.params["case"] // 10 % 2
        self.plugins = self.plugins or {
            name: x for name, x in manager.list_name_plugin() if name.startswith("accuracy-")
        }
        for name, plugin in self.plugins.items():
            if on and not manager.is_registered(plugin):
                manager.register(plugin, name)
            elif not on and manager.is_registered(plugin):
                manager.unregister(plugin)
        start = time.process_time()
        result = yield
        self.seconds[item.originalname][on].append(time.process_time() - start)
        return result


def main() -> int:
    timer = Alternation()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(TESTS)
        options = ["--accuracy", "--no-header", "-qq", "-p", "no:cacheprovider"]
        status = pytest.main([folder, "--rootdir", folder, *options], [timer])
    rows = []
    for name, sides in timer.seconds.items():
        off, on = (1e6 * statistics.median(x) for x in sides)
        rows.append((name, off, on, on / off))
    print(text_table(("test", "µs without", "µs with", "ratio"), rows))
    return int(status != 0 or not timer.plugins or rows[0][-1] >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
