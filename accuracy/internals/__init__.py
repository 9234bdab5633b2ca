"""All of torch's private APIs that the package uses. ruff refuses them anywhere else.

What is slow to import stands in `compiler`.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch import _refs as references
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims.context import TorchRefsMode
from torch.autograd.function import _SingleLevelFunction
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import (
    TreeSpec,
    keystr,
    register_pytree_node,
    tree_flatten,
    tree_leaves,
    tree_leaves_with_path,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "StorageWeakRef",
    "TorchDispatchMode",
    "TorchRefsMode",
    "TreeSpec",
    "decomposition_table",
    "keystr",
    "references",
    "tree_flatten",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

no_torch_function = torch._C.DisableTorchFunction
no_dispatch_modes = _disable_current_modes


@contextmanager
def lazy_views_honoured() -> Iterator[None]:
    """A dispatch mode turns off the keys that kernels such as `pinv` need for their inner `.mH`."""
    guard, key = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with guard(key.Conjugate, False), guard(key.Negative, False):
        yield


@contextmanager
def mode_flags_kept() -> Iterator[None]:
    """Dispatch modes note in globals that one is active, which goes wrong if two threads do it."""
    names = vars(_python_dispatch)
    before = {k: x for k, x in names.items() if k.startswith("_is_in_") and isinstance(x, bool)}
    try:
        yield
    finally:
        names.update(before)


@contextmanager
def compiler_off_if(condition: Callable[[], bool]) -> Iterator[None]:
    """The stance "force_eager", which is global, for just the calls that meet a condition."""
    from torch._dynamo import eval_frame

    usual = eval_frame._stance

    class Stance:
        def __getattr__(self, name: str) -> Any:
            return "force_eager" if name == "stance" and condition() else getattr(usual, name)

    stance: Any = Stance()
    eval_frame._stance = stance
    try:
        yield
    finally:
        if eval_frame._stance is stance:
            eval_frame._stance = usual


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def overload_of(op: Any) -> Any:
    """The operator behind a function made by `torch.library.custom_op`."""
    return getattr(op, "_opoverload", op)


def tensor_rebuilders() -> dict[str, Callable[..., Any]]:
    """The functions that the pickle of a dense tensor or parameter calls, by their full names."""
    names = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
    return {f"torch._utils.{name}": getattr(torch._utils, name) for name in names}


def operator_names() -> set[str]:
    return set(torch._C._dispatch_get_all_op_names())


def defining_module(op: OpOverload | OpOverloadPacket) -> str | None:
    """The module in which `torch.library.custom_op` made the operator, if it did."""
    definition = torch._library.custom_ops.OPDEFS.get("::".join(str(op).split(".")[:2]))
    return definition._init_fn.__module__ if definition else None


def chosen_overload(packet: OpOverloadPacket, args: Any, kwargs: Any) -> OpOverload:
    """The overload that a call with these arguments reaches."""
    name = torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs)  # type: ignore[attr-defined]
    return getattr(packet, name)


def register_container(kind: type, parts: Callable[[Any], list[Any]]) -> None:
    """Let the tree functions enter a class that is built from its `parts`, in order."""
    register_pytree_node(kind, lambda x: (parts(x), None), lambda items, _: kind(*items))


def register_record(kind: type, constants: list[str]) -> None:
    """Let the tree functions enter a dataclass. Its `constants` are no leaves."""
    names = [name for name in kind.__annotations__ if name not in constants]
    register_pytree_node(
        kind,
        lambda x: ([getattr(x, name) for name in names], [getattr(x, name) for name in constants]),
        lambda items, fixed: kind(**dict(zip(names + constants, [*items, *fixed], strict=True))),
    )


def tensors_by_path(tree: Any) -> list[tuple[str, Tensor]]:
    """Each tensor of a nested structure after its path, such as "['loss']" or "[1].values"."""
    try:
        leaves = tree_leaves_with_path(tree)
    except ValueError:  # a container registered without names for its children
        tensors = (x for x in tree_leaves(tree) if isinstance(x, Tensor))
        return [(f"[{place}]", x) for place, x in enumerate(tensors)]
    return [(keystr(path), leaf) for path, leaf in leaves if isinstance(leaf, Tensor)]


def is_composite(op: OpOverload) -> bool:
    """Whether ATen defines it by other operators; dispatch modes see those in inference mode."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key)


def unfused_flex_attention(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """What eager runs for the operator `flex_attention`, which is plain torch."""
    from torch._higher_order_ops.flex_attention import sdpa_dense

    return sdpa_dense(*args)


def unwrap(tensor: Tensor) -> Tensor | None:
    """The tensor inside `torch.func.grad`'s wrappers; None inside others, such as `vmap`'s."""
    functorch = torch._C._functorch
    while functorch.is_gradtrackingtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return None if functorch.is_functorch_wrapped_tensor(tensor) else tensor


def no_transforms() -> Any:
    """A context in which `torch.func` transforms do not wrap results."""
    return torch._C._DisableFuncTorch()


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Forward-mode differentiation uses zero tensors that have no memory."""
    return tensor._is_zerotensor()


def has_plain_memory(tensor: Tensor) -> bool:
    subclass = type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl
    exotic = tensor.is_quantized or tensor.is_nested or tensor.is_meta or subclass
    return tensor.layout == torch.strided and not exotic


def is_ordinary(x: Any) -> bool:
    """Whether it is a tensor with memory of its own that can be read as it stands."""
    if not issubclass(type(x), Tensor) or torch.nn.parameter.is_lazy(x):
        return False
    return has_plain_memory(x) and not is_symbolic_zero(x) and unwrap(x) is x


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass that computes on plain tensors that it holds, as torchao's do."""
    return _python_dispatch.is_traceable_wrapper_subclass(tensor) and not tensor.is_nested


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether torch allocated its memory, and no other tensor or array shares it."""
    storage = tensor.untyped_storage()  # which counts as a user too
    return storage.resizable() and torch._C._storage_Use_Count(storage._cdata) <= 2


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def around_comparisons(note: Callable[[Any, Callable[[], None]], None]) -> None:
    """Have `note(pair, compare)` run each comparison of values in `assert_close` and `assertEqual`.

    A pair has `actual`, `expected`, `rtol` and `atol`. This lasts as long as the process.
    """
    from torch.testing._comparison import NumberPair, TensorLikePair

    def noted(usual: Callable[..., None]) -> Callable[..., None]:
        return lambda pair, *args: note(pair, functools.partial(usual, pair, *args))

    for kind, name in ((TensorLikePair, "_compare_values"), (NumberPair, "compare")):
        setattr(kind, name, noted(getattr(kind, name)))


def opinfo_tables() -> tuple[list[Any], list[Any]]:
    """`op_db` and `python_ref_db`. Their import freezes the flags of `torch.backends` and patches
    how TorchScript is called, which is undone."""
    flags = torch.backends.flags_frozen.__globals__  # torch.backends is a proxy of that module
    switch = "__allow_nonbracketed_mutation_flag"
    mutable = flags.get(switch, True)
    calls = {cls: vars(cls)["__call__"] for cls in (torch._C.ScriptFunction, torch._C.ScriptMethod)}
    try:
        from torch.testing._internal.common_methods_invocations import op_db, python_ref_db
    finally:
        flags[switch] = mutable
        for cls, call in calls.items():
            cls.__call__ = call  # type: ignore[method-assign]
    return op_db, python_ref_db


def version(tensor: Tensor) -> int:
    """A count of the writes to a tensor, where torch keeps one."""
    return 0 if tensor.is_inference() else tensor._version


def buffer_slots(module: torch.nn.Module) -> dict[str, Any]:
    """The dictionary that holds a module's own buffers."""
    return module._buffers


def module_slots(module: torch.nn.Module) -> list[Any]:
    """Its buffers, parameters, children and forward hooks. TorchScript's are not dictionaries."""
    hooks = [x for name, x in vars(module).items() if name.startswith("_forward_")]
    return [module._buffers, module._parameters, module._modules, *hooks]


def keywords_of_hooked_call() -> dict[str, Any]:
    """Those of the module call whose hook is running. A global pre-hook is not given them."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals is not vars(torch.nn.modules.module):
        frame = frame.f_back
    return frame.f_locals.get("kwargs", {}) if frame else {}


def is_module_call(frame: FrameType) -> bool:
    """Whether a frame of `torch.nn` is the one in which a module, its `self`, is called."""
    return frame.f_code.co_name == "_call_impl"


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def with_globals(function: Any, scope: dict[str, Any]) -> Callable[..., Any]:
    """A copy of a Python function that looks its global names up in `scope`."""
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def without_override(function: Any) -> Callable[..., Any]:
    """A copy of a Python function of torch's that does not hand its own call to a function mode."""
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    return with_globals(function, function.__globals__ | checks)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def dispatch_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` made it. `torch.compiler.disable` leaves that mark too."""
    marked = hasattr(function, "_torchdynamo_orig_callable")
    return marked and not getattr(function, "_torchdynamo_disable", False)


def compiles_its_hooks(module: torch.nn.Module) -> bool:
    """As after `module.compile()`."""
    return getattr(module, "_compiled_call_impl", None) is not None


_applying = threading.local()


def _apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    def apply() -> Any:
        return super(_SingleLevelFunction, kind).apply(*args, **kwargs)  # type: ignore[misc]

    stand_in = getattr(_applying, "stand_in", None)
    if stand_in is None or kind.__module__.startswith("torch."):
        return apply()
    _applying.stand_in = None  # what a forward applies is its own affair
    try:
        return stand_in(kind, apply, args, kwargs)
    finally:
        _applying.stand_in = stand_in


_appliers: list[object] = []
_appliers_lock = threading.Lock()


@contextmanager
def functions_applied_by(stand_in: Callable[..., Any]) -> Iterator[None]:
    """In this thread, `stand_in(kind, apply, args, kwargs)` answers for users' autograd Functions.

    No mode sees `Function.apply`, and users bind it early, so its call of `super()` is caught.
    """
    before, _applying.stand_in = getattr(_applying, "stand_in", None), stand_in
    with _appliers_lock:
        _appliers.append(stand_in)
        _SingleLevelFunction.apply = classmethod(_apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _applying.stand_in = before
        with _appliers_lock:
            _appliers.remove(stand_in)
            if not _appliers:
                del _SingleLevelFunction.apply  # type: ignore[attr-defined]
