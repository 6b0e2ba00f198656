"""The ops of `ai.onnx.ml` that are plain arithmetic. Their fitted attributes become weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import numpy_helper

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.ir import DType, Node
from farm.ir.dims import maximum, minimum, product
from farm.ir.types import equate

CONVERTERS: Table = Converters()

FLOAT = DType.FLOAT32


def _weight(call: Call, name: str, dtype: DType = FLOAT, default: Sequence[float] | None = None) -> Node:
    values: Sequence[float]
    if default and not call.has(name):
        values = default
    else:
        values = call.reals(name) if dtype.is_float else call.ints(name)
    tensor = numpy_helper.from_array(np.array(values, dtype.numpy))
    return call.attempt.constant(tensor, f"{call.name}.{name}")


def _refuse_strings(call: Call) -> None:
    for attribute in call.node.attribute:
        if attribute.strings:
            hint = "fit the model on integer labels and categories"
            raise FarmError(f'"{attribute.name}" holds strings, which are not supported', hint=hint)


def _rows(x: Node) -> Node:
    """A matrix of float32 features. A vector is one row."""
    if x.rank not in (1, 2):
        raise FarmError(f"it needs a row or a matrix of features, not a {x.type}")
    return ops.cast(ops.reshape(x, (product(x.shape[:-1]), x.shape[-1])), FLOAT)


def _per_feature(values: Node, x: Node) -> Node:
    if values.type.size == 1:
        return ops.reshape(values, ())
    equate(product(x.shape[-1:]), values.type.size, "the numbers of features and of their values differ")
    return values


def _matches(x: Node, keys: Node) -> Node:
    """Equality, in which NaN equals NaN."""
    equal = ops.Equal(x, keys)
    return equal | ~(ops.Equal(x, x) | ops.Equal(keys, keys)) if x.dtype.is_float else equal


@CONVERTERS.add("ai.onnx.ml.Scaler")
def scaler(call: Call, x: Node) -> Node:
    wide = x.dtype if x.dtype is DType.FLOAT64 else FLOAT
    offset, scale = (
        ops.cast(_per_feature(_weight(call, name, default=[default]), x), wide)
        for name, default in (("offset", 0), ("scale", 1))
    )
    return ops.cast((ops.cast(x, wide) - offset) * scale, FLOAT)


@CONVERTERS.add("ai.onnx.ml.Normalizer")
def normalizer(call: Call, x: Node) -> Node:
    rows, total = _rows(x), ops.ReduceSum((1,), True)
    match call.choice("norm", "MAX", "L1", "L2"):
        case "MAX":
            norm = ops.ReduceMax((1,), True)(rows)
        case "L1":
            norm = total(ops.Abs(rows))
        case _:
            norm = ops.Sqrt(total(rows * rows))
    return ops.reshape(rows / ops.where(ops.Equal(norm, ops.like(0, norm)), 1, norm), x.shape)


@CONVERTERS.add("ai.onnx.ml.Binarizer")
def binarizer(call: Call, x: Node) -> Node:
    wide = x if x.dtype.is_float else ops.cast(x, DType.FLOAT64)
    return ops.cast(wide > call.real("threshold", 0.0), x.dtype)


@CONVERTERS.add("ai.onnx.ml.Imputer")
def imputer(call: Call, x: Node) -> Node:
    if x.dtype.is_float:
        missing, fill = call.real("replaced_value_float", 0.0), _weight(call, "imputed_value_floats")
    else:
        missing = call.integer("replaced_value_int64", 0)
        fill = _weight(call, "imputed_value_int64s", DType.INT64)
    return ops.where(_matches(x, ops.like(missing, x)), ops.cast(_per_feature(fill, x), x.dtype), x)


@CONVERTERS.add("ai.onnx.ml.ArrayFeatureExtractor")
def extractor(call: Call, x: Node, indices: Node) -> Node:
    x = x if x.rank > 1 else ops.reshape(x, (1, x.type.size))
    return ops.Gather(x.rank - 1, ops.OutOfRange.ERROR)(x, ops.reshape(indices, (indices.type.size,)))


@CONVERTERS.add("ai.onnx.ml.FeatureVectorizer")
def vectorizer(call: Call, first: Node, *rest: Node) -> Node:
    def fitted(x: Node, width: int) -> Node:
        rows = _rows(ops.reshape(x, (x.shape[0], product(x.shape[1:]))) if x.rank > 2 else x)
        kept = ops.crop(rows, (rows.shape[0], minimum(rows.shape[1], width)))
        return ops.pad(kept, (0, 0), (0, maximum(width - rows.shape[1], 0)))

    if len(widths := call.ints("inputdimensions")) != 1 + len(rest):
        raise FarmError(f'"inputdimensions" is {widths}, and must have one number for each operand')
    return ops.concatenate(1, *map(fitted, (first, *rest), widths))


@CONVERTERS.add("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(call: Call, x: Node) -> Node:
    _refuse_strings(call)
    values = ops.cast(ops.reshape(x, (*x.shape, 1)), DType.INT64)
    hot = ops.Equal(values, _weight(call, "cats_int64s", DType.INT64))
    if not call.integer("zeros", 1):
        unknown = ops.cast(~ops.ReduceMax((x.rank,), False)(hot), DType.INT64)
        count = ops.ReduceSum(tuple(range(x.rank)), False)(unknown)
        call.builder.sizes.require(count, 0, call.name, "{} of its values are in no category")
    return ops.cast(hot, FLOAT)


def _listed(call: Call, side: str) -> Node:
    if call.has(name := f"{side}_tensor"):
        return call.attempt.constant(call.tensor(name), f"{call.name}.{name}")
    if call.has(name := f"{side}_floats"):
        return _weight(call, name)
    return _weight(call, f"{side}_int64s", DType.INT64)


@CONVERTERS.add("ai.onnx.ml.LabelEncoder")
def label_encoder(call: Call, x: Node) -> Node:
    _refuse_strings(call)
    keys, values = _listed(call, "keys"), _listed(call, "values")
    if keys.rank != 1 or keys.shape != values.shape:
        raise FarmError(f"its keys are a {keys.type}, and its values a {values.type}")
    if call.has("default_tensor"):
        default = ops.reshape(_listed(call, "default"), ())
    else:
        is_float = values.dtype.is_float
        number = call.real("default_float", -0.0) if is_float else call.integer("default_int64", -1)
        default = ops.like(number, values)
    # If a key is listed twice, the last one counts.
    numbers = ops.where(_matches(ops.reshape(x, (*x.shape, 1)), keys), ops.Iota(keys.shape[0])(), -1)
    found = ops.ReduceMax((x.rank,), False)(numbers)
    return ops.where(found < 0, default, ops.Gather(0, ops.OutOfRange.IGNORE)(values, found))


def _linear(call: Call, x: Node, count: int, intercepts: str) -> Node:
    """`count` scores for each row. The coefficients are stored score by score."""
    rows, coefficients = _rows(x), _weight(call, "coefficients")
    if count < 1 or coefficients.type.size % count:
        raise FarmError(f"its {coefficients.type.size} coefficients do not divide among {count} scores")
    matrix = ops.swap_last_axes(ops.reshape(coefficients, (count, coefficients.type.size // count)))
    return ops.MatMul()(rows, matrix) + _weight(call, intercepts, default=[0])


def _probit(p: Node) -> Node:
    """The normal quantile, by Winitzki's approximation of erf's inverse, which ONNX Runtime also uses."""
    x, a = p * 2 - 1, 0.147
    log = ops.Log((1 - x) * (1 + x))
    v = log / 2 + 2 / (math.pi * a)
    size = ops.Sqrt((ops.Sqrt(v * v - log / a) - v) * 2)
    return ops.where(x < 0, -size, size)


def _transformed(call: Call, scores: Node) -> Node:
    transform = call.choice("post_transform", "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")
    if scores.shape[1] == 1 and transform != "PROBIT":
        return scores  # as ONNX Runtime leaves a lone score
    match transform:
        case "LOGISTIC":
            return ops.Sigmoid()(scores)
        case "SOFTMAX":
            return ops.Softmax((1,))(scores)
        case "SOFTMAX_ZERO":  # a score of zero takes no share
            return ops.Softmax((1,))(ops.where(ops.Abs(scores) <= 1e-7, -math.inf, scores))
        case "PROBIT":
            return _probit(scores)
    return scores


@CONVERTERS.add("ai.onnx.ml.LinearRegressor")
def linear_regressor(call: Call, x: Node) -> Node:
    return _transformed(call, _linear(call, x, call.integer("targets", 1), "intercepts"))


@CONVERTERS.add("ai.onnx.ml.LinearClassifier")
def linear_classifier(call: Call, x: Node) -> list[Node]:
    _refuse_strings(call)
    labels = _weight(call, "classlabels_ints", DType.INT64)
    count = len(call.reals("intercepts") if call.has("intercepts") else call.ints("classlabels_ints"))
    raw = _linear(call, x, count, "intercepts")
    scores = _transformed(call, raw)
    if count == 1 and labels.type.size == 2:  # one score, which is that of the second class
        scores = ops.Sigmoid()(raw) if call.text("post_transform", "") == "LOGISTIC" else scores
        best, scores = ops.cast(raw > 0, DType.INT64), ops.concatenate(1, 1 - scores, scores)
    elif count == labels.type.size:
        best = ops.arg_extreme(raw, 1, largest=True)
    else:
        raise FarmError(f"it has {count} intercepts for {labels.type.size} classes")
    chosen = ops.Gather(0, ops.OutOfRange.IGNORE)(labels, ops.reshape(best, scores.shape[:1]))
    return [chosen, scores]


@CONVERTERS.add("ai.onnx.ml.SVMRegressor")
def support_vector_regressor(call: Call, x: Node) -> Node:
    """A linear model over each row's kernel values against the support vectors, if there are any."""
    if count := call.integer("n_supports", 0):
        x = _kernel_values(call, _rows(x), count)
    score = _linear(call, x, 1, "rho")
    # As in ONNX Runtime, "post_transform" has no effect.
    return ops.where(score > 0, ops.like(1, score), -1) if call.integer("one_class", 0) else score


def _kernel_values(call: Call, rows: Node, count: int) -> Node:
    flat = _weight(call, "support_vectors")
    vectors = ops.reshape(flat, (count, flat.type.size // count))
    gamma, offset, degree = [*(call.reals("kernel_params") if call.has("kernel_params") else ()), 0, 0, 0][:3]
    kind = call.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    if kind == "RBF":
        gaps = ops.reshape(rows, (rows.shape[0], 1, rows.shape[1])) - vectors
        return ops.Exp(ops.ReduceSum((2,), False)(gaps * gaps) * -gamma)
    dots = ops.MatMul()(rows, ops.swap_last_axes(vectors))
    if kind == "LINEAR":
        return dots
    shifted = dots * gamma + offset
    return ops.Pow(shifted, ops.like(degree, dots)) if kind == "POLY" else ops.Tanh(shifted)
