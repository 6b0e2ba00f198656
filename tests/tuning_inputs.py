"""A MatMul to tune, and a winner for it that no timing had to decide."""

import msgspec
import numpy as np
from onnx import TensorProto, helper

from farm.compiler import build
from farm.compiler.cpu import Lowered
from farm.compiler.cpu.knobs import encode_knobs
from farm.models import cache
from farm.models.cache import schedules
from farm.runtime.targets import cpu_model, target_named
from farm.workers import fingerprints

HOST = target_named("host").name


def matmul(rows=24):
    """`y = a @ b`, which is one kernel."""
    shapes = {"a": [rows, 32], "b": [32, 64], "y": [rows, 64]}
    a, b, y = (helper.make_tensor_value_info(x, TensorProto.FLOAT, shape) for x, shape in shapes.items())
    graph = helper.make_graph([helper.make_node("MatMul", ["a", "b"], ["y"])], "matmul", [a, b], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def assert_multiplies(program):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype("f") for shape in ((24, 32), (32, 64)))
    np.testing.assert_array_equal(program.run({"a": a, "b": b})["y"], a @ b)


def store_winner(database, key, cpu=None):
    """Gives its code."""
    compiler = fingerprints.current().compiler
    with database.writing() as db:
        kernel = cache.read_kernels(db, [key])[key]
        schedule = encode_knobs(
            [msgspec.structs.replace(x, height=2) for x in Lowered(kernel, target_named("host")).knobs("")]
        )
        code = build(kernel, target_named(HOST), schedule)
        cache.add_tuned(db, compiler, "test", (key, HOST), cache.Tuned(schedule, cache.Built(code, 0)))
        standing = schedules.Standing(schedule, compiler, 0.003, 0.004, 9, True)
        schedules.save(db, cpu or cpu_model(), (key, HOST), standing, schedules.Kinship("", []), b"")
    return code
