"""The composite ops of training: gradients, losses, batch statistics and optimisers."""

from __future__ import annotations

from collections.abc import Sequence

from farm.errors import FarmError
from farm.ir import DType, Pattern, TensorType, broadcast_shapes
from farm.ops.composites import AlongAxes, Composite, MultiOutput, check_shape
from farm.ops.elementwise import NUMBERS
from farm.ops.movement import check_axes


class GeLUGrad(Composite, operands="dy x"):
    """The gradient of GeLU's tanh approximation."""


class FastGeLUGrad(Composite, operands="dy x"): ...


class SiLUGrad(Composite, operands="dy x"): ...


class SoftplusGrad(Composite, operands="dy x"): ...


class ReluGrad(Composite, operands="dy y", dtypes=NUMBERS): ...


class SigmoidGrad(Composite, operands="y dy"): ...


class TanhGrad(Composite, operands="y dy"): ...


class SqrtGrad(Composite, operands="y dy"): ...


class RsqrtGrad(Composite, operands="y dy"): ...


class LogSoftmaxGrad(AlongAxes, operands="y dy"): ...


class LayerNormGrad(MultiOutput, AlongAxes, operands="x dy variance mean scale", results="x scale scale"):
    epsilon: float


class ExtremumGrad(MultiOutput, results="x y", dtypes=NUMBERS):
    pattern = Pattern.REDUCE

    def check(self, operands: dict[str, TensorType]) -> None:
        x, y, dy = operands.values()
        check_shape(dy, broadcast_shapes(x.shape, y.shape), f"dy is {dy}, but the operands are {x} and {y}")


class MaximumGrad(ExtremumGrad, operands="x y dy"): ...


class MinimumGrad(ExtremumGrad, operands="x y dy"): ...


class SigmoidCrossEntropy(Composite, operands="logits labels"): ...


class SigmoidCrossEntropyGrad(Composite, operands="logits labels dy"): ...


class SoftmaxCrossEntropy(MultiOutput, operands="logits labels", results="logits labels"):
    """The loss of each row, and its gradient."""

    pattern = Pattern.REDUCE

    def types(self, operands: dict[str, TensorType]) -> Sequence[TensorType]:
        logits = operands["logits"]
        check_axes(logits, logits.rank - 1)
        return [logits.with_shape(logits.shape[:-1]), logits]


class Dropping(Composite):
    keep_prob: float

    def check(self, operands: dict[str, TensorType]) -> None:
        if not 0 < self.keep_prob <= 1:
            raise FarmError(f"keep_prob is {self.keep_prob}, and must be above 0 and at most 1")
        super().check(operands)


class Dropout(MultiOutput, Dropping, operands="x noise", results="x x"):
    """The kept elements, scaled up, and the mask. `noise` is uniform on 0..1."""

    output: int


class DropoutGrad(Dropping, operands="dy mask", results="dy"): ...


class PerChannel(MultiOutput):
    """Takes statistics over all axes but `axis`. Each operand but `x` and `dy` has one value a channel."""

    pattern = Pattern.REDUCE
    axis: int
    is_training: bool
    epsilon: float

    def check(self, operands: dict[str, TensorType]) -> None:
        x = operands["x"]
        check_axes(x, self.axis)
        for name, operand in operands.items():
            problem = f"{name} cannot be {operand}, with the channels on axis {self.axis} of {x}"
            if name in ("x", "dy"):
                check_shape(operand, x.shape, problem)
            else:
                check_shape(operand.with_shape((operand.size,)), (x.shape[self.axis],), problem)


class BatchNorm(PerChannel, operands="x scale bias mean variance", results="x mean variance mean variance"):
    """The result; the running mean and variance; and the mean and inverse deviation that were used."""

    momentum: float


class BatchNormGrad(PerChannel, operands="dy x scale mean spread", results="x scale scale"):
    """`spread` is the inverse deviation in training, and the variance otherwise."""


class ClipByNorm(AlongAxes, operands="x limit", results="x"):
    def types(self, operands: dict[str, TensorType]) -> Sequence[TensorType]:
        return [TensorType(DType.FLOAT32, operands["x"].shape)]


class ClipByNormNoDivSum(Composite, operands="x threshold floor"): ...


class Adam(MultiOutput, operands="w m v b1_power b2_power lr b1 b2 epsilon g", results="w m v"):
    use_nesterov: bool


class AdamWeightDecay(MultiOutput, operands="w m v lr b1 b2 epsilon decay g", results="w m v"): ...


class FusedAdam(MultiOutput, operands="b1 c1 b2 c2 epsilon lr w m v g", results="w m v"):
    """`c1` and `c2` are the complements, `1 - b1` and `1 - b2`."""


class FusedAdamWeightDecay(MultiOutput, operands="b1 c1 b2 c2 epsilon lr w m v g decay", results="w m v"): ...


class LambUpdate(MultiOutput, operands="g v m w b1 c1 b2 c2 epsilon step use decay", results="w v m"):
    """The direction to move `w` in, and the new moments."""


class LambStep(Composite, operands="w_norm g_norm lr update w", results="w"): ...
