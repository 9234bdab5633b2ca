import torch

import accuracy
from accuracy.oracle import limits
from accuracy.oracle.rules import all_rules, custom
from accuracy.studies.cluster import Cluster
from accuracy.studies.environment import read_flags, write_flags


def test_workers_inherit_flags_limits_and_rules(monkeypatch):
    def look(x):
        settings = torch.get_float32_matmul_precision(), limits.current_limits()
        return *settings, accuracy.precise(torch.exp, x).value.item()

    exp = torch.ops.aten.exp.default
    monkeypatch.setattr(custom, "_DEFINITIONS", {})
    monkeypatch.setitem(all_rules(), exp, None)
    accuracy.register_rule(exp, lambda x: x + 7)
    flags = read_flags()
    torch.set_float32_matmul_precision("high")
    try:
        with accuracy.limits(precision=256, memory=2**30), Cluster(workers=1) as cluster:
            seen = dict(cluster.map(look, [torch.ones((), dtype=torch.bfloat16)]))
    finally:
        write_flags(flags)
    assert seen == {0: ("high", limits.Limits(precision=256, memory=2**30), 8.0)}
    assert read_flags() == flags
