"""A capture as a backend: the call in it that was made on these inputs, and its result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from accuracy.analysis.modules.boundaries import Boundary, paired
from accuracy.analysis.modules.paths import Paths
from accuracy.causes.probes import Arguments
from accuracy.errors import AccuracyError
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.recorder import same_values
from accuracy.oracle.recording.result import Recording, returned_part
from accuracy.taps.files import Capture, read_capture
from accuracy.taps.hooks import named_arguments, visible_modules
from accuracy.taps.transcript import Sighting, Transcript, weights_of
from accuracy.verdict.matching import output_paths


def call_in(capture: Capture, model: Any, arguments: Arguments, paths: Paths) -> Transcript[Tensor]:
    """Raises unless the file is whole, and is of this model on these inputs."""
    calls = read_capture(capture.path)
    if not isinstance(model, nn.Module):
        raise AccuracyError(
            f"a capture is judged module by module, so fn must be the model itself, not a "
            f"{type(model).__name__}"
        )
    paths.check_against({call.path for found in calls for call in found.calls})
    if why := _why_foreign(calls[0], model, paths):
        raise AccuracyError(f"{capture.path} is a capture of another model: {why}")
    given = dict(named_arguments(*arguments))
    reasons = [_why_other_inputs(found, given) for found in calls]
    if all(reasons):
        which = f"none of its {len(calls)} calls fits; in the first, " * (len(calls) > 1)
        raise AccuracyError(f"{capture.path} was captured on other inputs: {which}{reasons[0]}")
    fitting = [found for found, reason in zip(calls, reasons, strict=True) if not reason]
    return max(fitting, key=lambda found: bool(found.of_root("result", gradients=True)))


def _why_foreign(theirs: Transcript[Tensor], model: nn.Module, paths: Paths) -> str:
    """A port may rename, fuse or fold some weights, but not nearly all of them."""
    own = [path for path, _ in visible_modules(model) if path]
    if own and {call.path for call in theirs.calls}.isdisjoint(map(paths, own)):
        found = next((f"such as {x.path!r}" for x in theirs.calls if x.path), "it has none")
        return (
            f"none of its modules ({found}) has the path of one of fn's (such as {own[0]!r}); "
            "if they are only named otherwise, give paths="
        )
    weights = weights_of(model).items()
    pairs = [
        (x, theirs.weights[paths(name)]) for name, x in weights if paths(name) in theirs.weights
    ]
    pairs = [(a, b) for a, b in pairs if len(set(a.sample)) > 1 or a.shape != b.shape]
    if pairs and not any(a.resembles(b) for a, b in pairs):
        what = "shapes" if any(a.shape != b.shape for a, b in pairs) else "values"
        if what == "shapes" or len(pairs) > 1:
            return f"the {len(pairs)} weights that it shares with fn by name have other {what}"
    return ""


def _why_other_inputs(theirs: Transcript[Tensor], given: dict[str, Tensor]) -> str:
    left = [theirs.read(x.key) for x in theirs.of_root("operand")]
    for name, x in given.items():
        x = x.detach().cpu()
        place = next((i for i, y in enumerate(left) if same_values(x, y.to(x.dtype))), None)
        if place is not None:
            del left[place]
        elif x.numel():
            return (
                f"it had no operand with the shape {tuple(x.shape)} and the values of input {name}"
            )
    return f"it had a further operand of shape {tuple(left[0].shape)}" if left else ""


def upstream_in(
    theirs: Transcript[Tensor], results: Iterable[tuple[str, Tensor]]
) -> dict[str, Tensor]:
    """The gradients that the captured backward pass began with, by the names of `fn`'s results."""
    ours = [Sighting(0, "result", name, False, tuple(x.shape), x.dtype, 0) for name, x in results]
    keys = {x.name: x.key for x in reversed(theirs.of_root("result", gradients=True))}
    pairs = paired(ours, theirs.of_root("result"))
    return {a.name: theirs.read(keys[b.name]) for a, b in pairs if b.name in keys}


def output_of(
    capture: Capture, theirs: Transcript[Tensor], program: Recording, boundaries: Sequence[Boundary]
) -> list[Tensor]:
    """The tensors that stand for those that `fn` returns, flat."""
    last = {x.ref: x for x in boundaries if not x.ours.is_inward}
    refs = program.outputs[: len(tensors_of(returned_part(program.result)))]
    for ref, path in zip(refs, output_paths(program.result), strict=False):
        if ref not in last or (last[ref].ours.call and not last[ref].ours.is_gradient):
            shapes = [x.shape for x in theirs.of_root("result")]
            raise AccuracyError(
                f"{capture.path} is a capture of another model or call: it has nothing for fn's "
                f"output{path} of shape {tuple(ref.shape)}, and returned the shapes {shapes}"
            )
    return [theirs.read(last[ref].theirs.key).to(ref.device) for ref in refs]
