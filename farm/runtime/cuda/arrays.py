"""Other libraries' tensors that are on the GPU already, as `__cuda_array_interface__` describes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from farm.errors import FarmError
from farm.ir import Array, DType
from farm.runtime.cuda.device import DEFAULT_STREAM, device
from farm.runtime.interface import Interface
from farm.runtime.machine import Machine
from farm.runtime.memory import ALIGNMENT, ForeignArray, address


class DeviceArray(ForeignArray):
    """A NumPy view of the GPU's memory. NumPy may compare its addresses, but must never follow them."""

    __array_ufunc__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}, {list(self.shape)})"

    __str__ = __repr__

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shares_memory, np.may_share_memory):
            return super().__array_function__(function, types, args, kwargs)
        return _copy(*args) if function is np.copyto else NotImplemented


def _copy(destination: Array, source: Array) -> None:
    device().copy(address(destination), address(source), source.nbytes)


class GpuInterface(Interface):
    """Tensors that are on the GPU already are used where they lie."""

    def run(self, machine: Machine, feeds: Any, out: Any) -> dict[str, Array]:
        results = super().run(machine, _viewed(feeds, "input"), _viewed(out, "out"))
        return {name: x.owner if isinstance(x, DeviceArray) else x for name, x in results.items()}


def _viewed(tensors: Any, role: str) -> Any:
    """The mapping, with a view of each tensor that is on the GPU, once the work queued for it is done."""
    if not isinstance(tensors, Mapping):
        return tensors
    views, streams = dict(tensors), set()
    for name, tensor in tensors.items():
        try:
            if description := getattr(tensor, "__cuda_array_interface__", None):
                views[name] = _view(tensor, description)
                streams.add(description.get("stream") or DEFAULT_STREAM)
        except (TypeError, ValueError, RuntimeError) as error:
            raise FarmError(f"not an array that can be used: {error}", place=f'{role} "{name}"') from None
    for stream in streams:
        with device().current():
            device().call("cuStreamSynchronize", stream)
    return views


def _view(tensor: object, description: Mapping[str, Any]) -> DeviceArray:
    fields = {name: description.get(name) for name in ("shape", "typestr", "data", "strides")}
    if 0 in fields["shape"]:  # type: ignore[operator]
        fields["data"] = ALIGNMENT, False  # NumPy refuses a null pointer
    array = np.asarray(SimpleNamespace(__array_interface__=fields | {"version": 3}, owner=tensor))
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        raise ValueError("a tensor on the GPU must be contiguous")
    if array.size and not device().holds(address(array)):
        raise ValueError(f"it is not on the {device().name} that runs the program")
    # The interface has no name for bfloat16, so libraries call it two bytes of no type.
    view = array.view(DType.BFLOAT16.numpy if array.dtype == "V2" else array.dtype, DeviceArray)
    view.owner = tensor
    return view
