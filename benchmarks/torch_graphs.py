"""A graph of primitives as a PyTorch module, so that PyTorch can be timed on the very same kernels."""

from functools import partial, reduce

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import pad

from farm import ops

_RENAMED = {
    "Rem": "fmod",
    "Equal": "eq",
    "Less": "lt",
    "LessEqual": "le",
    "Select": "where",
    "MatMul": "matmul",
    "ShiftLeft": "bitwise_left_shift",
    "ShiftRight": "bitwise_right_shift",
    **{name: f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
}
_TAKE_A_NUMBER = {ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Rem, ops.Pow, ops.Equal, ops.Less, ops.LessEqual}
_FOLDS = {"ReduceSum": torch.sum, "ReduceProd": torch.prod, "ReduceMax": torch.amax, "ReduceMin": torch.amin}
_SCATTERS = {"add": "sum", "multiply": "prod", "maximum": "amax", "minimum": "amin"}


def tensors(graph, inputs, device):
    """Copies of the named arrays, in the graph's order. Complex numbers become pairs."""
    arrays = (np.ravel(inputs[x.name]).view(x.dtype.numpy).reshape(x.shape) for x in graph.inputs)
    return [torch.tensor(array, device=device) for array in arrays]


def arrays(source, outputs):
    """The inverse, for outputs."""
    named = {name: x.cpu().numpy() for name, x in zip(source.output_names, outputs, strict=True)}
    return {name: x.view("c8")[..., 0] if name in source.complex_names else x for name, x in named.items()}


def translate(graph, examples, device):
    """For a graph of fixed shapes. As ours does, the module writes over the inputs that outputs alias."""

    def run(*inputs):
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = [values[x] for x in node.inputs]
            if node.op in _TAKE_A_NUMBER and isinstance(node.inputs[1].op, ops.Constant):
                operands[1] = node.inputs[1].op.value  # as a person would write it, and with one launch fewer
            values[node] = _apply(node, operands, device)
        outputs = [values[x].clone() if x in graph.inputs else values[x].contiguous() for x in graph.outputs]
        for output, overwritten in graph.aliases:
            outputs[output] = inputs[overwritten].copy_(outputs[output])
        return outputs

    module = make_fx(run, tracing_mode="fake")(*examples)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _apply(node, operands, device):
    op, dtype = node.op, getattr(torch, node.dtype.numpy.name)
    x = operands[0] if operands else None
    match op:
        case ops.Constant():
            return torch.full((), op.value, dtype=dtype, device=device)
        case ops.Iota():
            return torch.arange(op.size, device=device)
        case ops.Cast():
            return x.to(dtype)
        case ops.Reshape():
            return x.reshape(op.shape)
        case ops.Transpose():
            return x.permute(op.permutation)
        case ops.Broadcast():
            return x.expand(op.shape)
        case ops.Slice() if min(op.steps) > 0:
            cuts = zip(op.starts, op.steps, op.shape, strict=True)
            return x[tuple(slice(start, start + step * count, step) for start, step, count in cuts)]
        case ops.Pad() if isinstance(fill := node.inputs[1].op, ops.Constant):
            widths = reversed(list(zip(op.before, op.after, strict=True)))
            return pad(x, [width for pair in widths for width in pair], value=fill.value)
        case ops.Windows():
            windows = x.unfold(op.axis, (op.size - 1) * op.dilation + 1, op.stride)
            return windows[..., :: op.dilation].movedim(-1, op.axis + 1)
        case ops.Unpack():
            return x.transpose(-2, -3).flatten(-2)[..., : op.columns]
        case ops.Concat():
            return torch.cat(operands, op.axis)
        case ops.Gather(out_of_range=ops.OutOfRange.IGNORE):
            indices, inside = _clamped(operands[1], x.shape[op.axis])
            taken = x[(slice(None),) * op.axis + (indices,)]
            return taken.where(inside.reshape(inside.shape + (1,) * (x.ndim - op.axis - 1)), 0)
        case ops.Scatter(out_of_range=ops.OutOfRange.IGNORE) if op.combine.function:
            indices, inside = _clamped(operands[1], len(x))
            column, updates = (-1,) + (1,) * (x.ndim - 1), operands[2]
            updates = updates.masked_fill(
                ~inside.reshape(column), ops.identity(op.combine.function, node.dtype)
            )
            return x.scatter_reduce(
                0, indices.reshape(column).expand_as(updates), updates, _SCATTERS[op.combine]
            )
        case ops.Fold():
            fold = partial(_FOLDS[op.name], keepdim=True)
            # torch.prod takes one axis, and to the others no axes means all of them.
            is_stepwise = isinstance(op, ops.ReduceProd) or not op.axes
            return (
                (reduce(fold, op.axes, x) if is_stepwise else fold(x, op.axes)).to(dtype).reshape(node.shape)
            )
        case _ if op == ops.Div and not dtype.is_floating_point:
            return torch.div(*operands, rounding_mode="trunc")
        case ops.Function() | ops.Select() | ops.MatMul():
            return getattr(torch, _RENAMED.get(op.name, op.name.lower()))(*operands)
    raise NotImplementedError(f"{op} has no translation")


def _clamped(indices, size):
    clamped = indices.long().clamp(0, size - 1)
    return clamped, clamped == indices
