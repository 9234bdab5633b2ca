"""The core works where only torch and the few packages that the README lists are installed."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the core needs psutil")

CORE = """
import math, torch, accuracy
from accuracy import metrics

x = torch.randn(256, 4096).bfloat16()
softmax = lambda x: x.softmax(-1)
result = accuracy.compare(softmax, x, backends={"high": lambda x: softmax(x) * 1.1})
assert result["eager"].ok and result["high"].verdict == "inaccurate"
assert "high" in str(result) and "high" in result._repr_html_()
assert metrics.summarize(x.double().exp().float(), x.double().exp()).max_ulp <= 0.5
assert accuracy.floats.round(x, "bfloat16").equal(x.double())

x = torch.rand(8, 16)
assert accuracy.precise(torch.sqrt, x.double()).value[0, 0] == math.sqrt(x[0, 0])
accuracy.assert_accurate(torch.tanh, x, grad=True)
assert accuracy.compare(torch.tanh, x).ok
found = accuracy.check(torch.relu, x, backend=torch.clone, seconds=1)
assert not found and "torch" in found.script and "failed" in str(found)

model = torch.nn.Sequential(torch.nn.Linear(16, 4), torch.nn.GELU())
with accuracy.capture(model, "run.safetensors"):
    model(x)
assert accuracy.compare(model, x, backends=["run.safetensors"]).ok

try:
    result.to_frame()
except ModuleNotFoundError as error:
    print(error.name)
"""


def with_their_needs(names):
    found, waiting = {}, list(names)
    while waiting:
        distribution = metadata.distribution(waiting.pop())
        if found.setdefault(distribution.name, distribution) is distribution:
            needs = map(Requirement, distribution.requires or ())
            waiting += [x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""})]
    return found.values()


def test_the_core_needs_only_what_the_readme_installs(tmp_path):
    (listed,) = re.findall(r"--no-deps \. && pip install (.*)", (ROOT / "README.md").read_text())
    site = tmp_path / "site"
    site.mkdir()
    for distribution in with_their_needs(["torch", *listed.split()]):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    (tmp_path / "core.py").write_text(CORE)
    done = subprocess.run(
        [sys.executable, "-S", "core.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [site, ROOT]))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["pandas"]
