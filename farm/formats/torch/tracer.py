"""Converting ATen ops, one by one. An op with no converter is run through PyTorch's decomposition of it.

A decomposition runs on fake tensors, and this dispatch mode converts each op that it calls. So the types and
strides of results are always those of the original op, and an op that fails anywhere inside is refused whole.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from farm import ops
from farm.errors import FarmError
from farm.formats.random_keys import RandomKeys
from farm.formats.torch.call import Call, reshaped
from farm.formats.torch.converters import CONVERTERS
from farm.formats.torch.sizes import Sizes, check_tensor, dtype_of
from farm.ir import Array, Node, TensorType, parameter, topological_order
from farm.ir.graph import named_after


def array_of(tensor: torch.Tensor) -> Array:
    """A view that keeps the tensor alive. `Tensor.numpy` refuses bfloat16, and pins the storage's size."""
    with unset_fake_temporarily(), torch._C._DisableTorchDispatch():
        raw = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    return np.from_dlpack(raw).view(dtype_of(tensor.dtype).numpy).reshape(tensor.shape)


def short_name(op: Any) -> str:
    """Such as `add.Tensor` or `prims.add`."""
    return str(op).removeprefix("aten.").removesuffix(".default")


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.sizes, self.name = Sizes(), ""
        self.weights: dict[Node, Callable[[], Array]] = {}
        self.keys = RandomKeys(lambda x: self.weight(x.type, x.op.reference))
        self._nodes: dict[
            int, tuple[Any, Node]
        ] = {}  # by id. The value is kept, so that its id stays its own.
        self._earlier: set[Node] = set()
        self._open: list[Any] = []  # the ops that are being decomposed

    def weight(self, type: TensorType, load: Callable[[], Array], name: str = "") -> Node:
        self.weights[node := parameter(type, name)] = load
        return node

    def bind(self, value: Any, node: Node, *, is_new: bool = False) -> None:
        """If it `is_new`, the node and those that it brings with it get the name of the present op."""
        fresh = topological_order([node], self._earlier)
        if is_new and fresh:
            node = named_after(self.name, node, (x for y in fresh for x in y.inputs if x in self._earlier))
        self._earlier.update(topological_order([node], self._earlier))
        self._nodes[id(value)] = value, node

    def converted(self, value: Any) -> Any:
        """An argument as a converter takes it."""
        if isinstance(value, list | tuple):
            return [self.converted(x) for x in value]
        if id(value) in self._nodes:
            return self._nodes[id(value)][1]
        if isinstance(value, torch.Tensor):
            return self._constant(value)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            raise FarmError("it takes a number that only a run can tell")
        return self.sizes.dim(value) if isinstance(value, torch.SymInt) else value

    def _constant(self, tensor: torch.Tensor) -> Node:
        real = tensor.constant if isinstance(tensor, FakeTensor) else tensor
        if real is None:
            raise FarmError("it takes a tensor that the graph does not compute")
        type = self.sizes.type(real)
        load = partial(array_of, real)
        self.bind(tensor, node := self.weight(type, load) if type.rank else ops.constant(load(), type.dtype))
        return node

    def __torch_dispatch__(self, op: Any, _: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with enable_python_dispatcher():  # without it, some rules for shapes fix the symbols' values
            result = op(*args, **(kwargs or {}))
        if any(isinstance(x, torch.Tensor) for x in tree_leaves(result)):  # and not a question about sizes
            self.apply(op, args, kwargs or {}, result)
        return result

    def apply(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """Bind each tensor of `result` to its node."""
        if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
            raise FarmError("it is not supported")
        arguments = [
            args[n] if n < len(args) else kwargs.get(x.name, x.default_value)
            for n, x in enumerate(op._schema.arguments)
        ]
        results = result if isinstance(result, list | tuple) else [result]
        for tensor in (x for x in tree_leaves((arguments, results)) if isinstance(x, torch.Tensor)):
            check_tensor(tensor)
        operands, family = self.converted(arguments), short_name(op.overloadpacket)
        if name := next((x for x in (short_name(op), f"{family}.*") if x in CONVERTERS), None):
            call = Call(family.removeprefix("prims."), self.name, arguments, result, self.sizes, self.keys)
            found = CONVERTERS[name](call, *operands)
        else:
            found = self.converted(self._decomposed(op, args, kwargs, results))
        for fake, node in zip(results, found if isinstance(found, Sequence) else [found], strict=True):
            if fake is not None:
                settled = _settled(node, self.sizes.type(fake))
                self.bind(fake, settled, is_new=True)

    def _decomposed(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any) -> Any:
        formula = _for_each(op) or decomposition_table.get(op) or op.decompose
        outermost = not self._open
        if op in self._open:
            raise FarmError("it is not supported")
        self._open.append(op)
        try:
            with detect_fake_mode(results), enable_python_dispatcher(), self:
                found = formula(*(list(x) if isinstance(x, list) else x for x in args), **kwargs)
        except FarmError as error:
            if outermost and error.place:
                raise FarmError(f"it needs {error.place}: {error.message}") from None
            raise
        except Exception as error:  # a decomposition may take fewer cases than its op
            raise FarmError(f"PyTorch cannot decompose it: {error!s:.200}") from None
        finally:
            self._open.pop()
        if found is NotImplemented:
            raise FarmError("it is not supported", place=None if outermost else short_name(op))
        return found


def _for_each(op: Any) -> Callable[..., Any] | None:
    """The decomposition of an optimiser's op on lists of tensors."""
    name = op.overloadpacket.__name__
    if not name.startswith("_foreach_"):
        return None

    def mapped(*args: Any, **kwargs: Any) -> list[Any]:
        single = getattr(torch.ops.aten, name.removeprefix("_foreach_"))
        count = next(len(x) for x in args if isinstance(x, list))
        named = dict(zip((x.name for x in op._schema.arguments), args, strict=False))
        rows = [{k: x[n] if isinstance(x, list) else x for k, x in named.items()} for n in range(count)]
        if name == "_foreach_norm":
            return [torch.linalg.vector_norm(*row.values(), **kwargs) for row in rows]
        if name.startswith("_foreach_addc") and len(args) == 4:  # the single op takes its factor by name
            return [single(*list(row.values())[:3], value=list(row.values())[3]) for row in rows]
        return [single(*row.values(), **kwargs) for row in rows]

    return mapped


def _settled(x: Node, type: TensorType) -> Node:
    x, shape = ops.cast(x, type.dtype), type.shape
    if x.type.size == type.size:
        return ops.reshape(x, shape)
    if x.rank > type.rank:
        return reshaped(x, shape)
    x = ops.reshape(x, (*[1] * (type.rank - x.rank), *x.shape))
    pairs = list(zip(x.shape, shape, strict=True))
    if any(a not in (1, b) and isinstance(a, int) and isinstance(b, int) for a, b in pairs):
        raise FarmError(f"its result would be {x.type}, and must be {type}")
    return ops.broadcast(ops.fit(x, [1 if a == 1 else b for a, b in pairs]), shape)
