"""`pytest --accuracy` on red tests of Triton kernels."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

TESTS = """
import torch, torch.nn.functional as F
from torch.testing import assert_close
from tests.gpu import triton_kernels as kernels

def test_actual():
    x = torch.randn(32, 781, device="cuda", dtype=torch.float16)
    assert_close(kernels.softmax(x, padding=0.0), x.float().softmax(-1).half())

def test_expected():
    x = (torch.randn(32, 781, device="cuda") * 5).half()
    assert torch.allclose(kernels.softmax(x), x.exp() / x.exp().sum(-1, keepdim=True), atol=1e-3)

def test_neither():
    x, upstream = torch.randn(2, 32, 781, device="cuda")
    found = kernels.softmax_gradient(x, upstream)
    x = x.clone().requires_grad_()
    x.softmax(-1).backward(upstream)
    assert_close(found.cpu(), x.grad.cpu(), atol=0, rtol=0)
"""


def test_red_tests_of_triton_kernels_are_decided(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    # The package need not be installed, so the plugin is named.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": path}
    options = ["-p", "accuracy.pytest_plugin", "-p", "no:cacheprovider", "--accuracy", "--tb=short"]
    command = [sys.executable, "-m", "pytest", *options]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    print(output.stdout)
    found = re.findall(r"::test_(\w+) +(\w+) is at fault", output.stdout)
    assert found == [(side, side) for side in ("actual", "expected", "neither")]
    assert "second run" not in output.stdout
