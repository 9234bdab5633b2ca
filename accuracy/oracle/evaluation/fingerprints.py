"""64-bit hashes of how each element was computed.

No precision can prove exp(x) == exp(y), but x == y can. Elements with equal fingerprints are the
same function of the same numbers, bar a collision with odds of about 2⁻⁶⁴ a pair.
"""

from __future__ import annotations

import torch
from torch import Tensor

from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.evaluation.graph import Applied, Moved, Node, Product, Rows

_COMMUTATIVE = (f.ADD, f.MULTIPLY, f.MAXIMUM, f.MINIMUM)
_NEUTRAL = {f.ADD: 0, f.SUBTRACT: 0, f.MULTIPLY: 1, f.DIVIDE: 1}


def _mix(x: Tensor, salt: Tensor | int = 0) -> Tensor:
    """The finaliser of SplitMix64. Products of int64 tensors wrap."""
    x = x + salt + 0x2545F4914F6CDD1D
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)):
        x = (x ^ ((x >> shift) & ((1 << (64 - shift)) - 1))) * factor
    return x


def _positions(x: Tensor, dim: int) -> Tensor:
    return _mix(torch.arange(x.shape[dim], device=x.device)).reshape(-1, *[1] * (-1 - dim))


def _of_operation(node: Node) -> Tensor:
    parts = [x.fingerprints for x in node.operands if x.fingerprints is not None]
    if isinstance(node, Moved):
        return node.mover(*parts)
    if isinstance(node, Product):
        rows, columns = (
            _mix(x, _positions(x, dim)).sum(dim, True)
            for x, dim in zip(parts, (-1, -2), strict=True)
        )
        return _mix(_mix(rows), columns)
    if isinstance(node, Rows):
        x, salt = parts[0], id(node.function)
        row = _mix(x, 0 if node.function in (f.SUM, f.MAX) else _positions(x, -1)).sum(-1, True)
        result = _mix(_mix(row, salt), _positions(node.interval.low, -1))
        if node.function is f.MAX:  # it is its largest element, if that is plain to see
            interval = node.operands[0].interval
            best = x.gather(-1, interval.low.argmax(-1, keepdim=True))
            clear = ((interval.high < node.interval.low) | (x == best)).all(-1, keepdim=True)
            return best.where(clear, result)
        return result
    if isinstance(node, Applied) and node.function is not f.HULL:
        result = torch.zeros_like(parts[0])
        for place, part in enumerate(parts):
            result = result + _mix(part, 0 if node.function in _COMMUTATIVE else place * 2**40)
        result = _mix(result, id(node.function))
        if node.function in (f.MAXIMUM, f.MINIMUM):
            a, b = (x.interval for x in node.operands)
            lesser, greater = parts if node.function is f.MINIMUM else parts[::-1]
            result = lesser.where(a.high < b.low, greater.where(b.high < a.low, result))
        if node.function in _NEUTRAL:
            for place in (1, 0) if node.function in _COMMUTATIVE else (1,):
                other = node.operands[place].interval
                neutral = (other.low == _NEUTRAL[node.function]) & (other.high == other.low)
                result = parts[1 - place].where(neutral, result)
        if node.function is f.NEGATE:  # so that two negations cancel
            result = ~parts[0]
        return result
    own = torch.arange(node.shape.numel(), device=node.interval.low.device).reshape(node.shape)
    return _mix(_mix(own), node.serial)


def fingerprints(target: Node) -> Tensor:
    for node in target.ancestry(lambda node: node.fingerprints is not None):
        interval = node.interval
        by_value = _mix(interval.low.contiguous().view(torch.int64))
        node.fingerprints = (
            by_value if interval.is_point else by_value.where(interval.exact(), _of_operation(node))
        )
    assert target.fingerprints is not None
    return target.fingerprints
