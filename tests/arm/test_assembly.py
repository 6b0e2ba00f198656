"""What emulation cannot show: that the inner loops are tight, and that threads order their accesses."""

import re
from collections import Counter

import pytest

from farm import ops
from farm.compiler import llvm_ir
from farm.compiler.codegen.llvm import emit_assembly
from farm.compiler.cpu.runner import runner_ir
from farm.ir import DType, Graph, Symbol, document
from farm.runtime.targets import TARGETS
from farm.workers.expanders import expand
from tests.compiler.kernels import tensor

ARM = TARGETS["aarch64"]


def kernel_ir(formula, *inputs):
    return llvm_ir(document.encode(expand(Graph(inputs, (formula(*inputs),)))), ARM)


def inner_loops(text):
    """The instructions of each loop that has no branch inside it."""
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:b\.|cbn?z).*\1$", emit_assembly(text, ARM), re.M)
    return [body.strip().splitlines() for _, body in loops]


def opcodes(loop):
    return Counter(line.split()[0] for line in loop)


def test_a_matmul_multiplies_by_lane_in_registers():
    loop = max(inner_loops(kernel_ir(ops.MatMul(), tensor(120, 384), tensor(384, 64))), key=len)
    assert sum(bool(re.search(r"fmla.*\.s\[\d\]", line)) for line in loop) == 80
    assert len(loop) <= 110
    assert not any("[sp" in line for line in loop)


@pytest.mark.parametrize(
    ("formula", "inputs"),
    [
        (ops.Softmax((1,)), [tensor(64, 128)]),
        (lambda a, b: ops.Erf(ops.MatMul()(a, b)), [tensor(120, 384), tensor(384, 64)]),
    ],
    ids=["exp", "erf"],
)
def test_polynomials_keep_their_constants_in_registers(formula, inputs):
    (loop,) = {len(x): x for x in inner_loops(kernel_ir(formula, *inputs)) if opcodes(x)["fmin"]}.values()
    assert not opcodes(loop)["dup"]
    assert not any("[sp" in line for line in loop)


def test_float16_converts_in_one_instruction():
    text = kernel_ir(lambda x: ops.Cast(DType.FLOAT16)(x * x), tensor(4096, dtype="float16"))
    assert {"fcvtl", "fcvtn"} <= opcodes(max(inner_loops(text), key=len)).keys()


@pytest.mark.parametrize("length", [7, Symbol("n")], ids=str)
def test_tails_need_no_mask(length):
    assert "masked" not in kernel_ir(ops.Softmax((1,)), tensor(5, length))


def test_the_runner_acquires_and_releases():
    text = runner_ir(ARM)
    accesses = re.findall(
        r"(atomicrmw \w+|load atomic|store atomic) .*?ptr %(\w+)\.at.*? (monotonic|acquire|release|seq_cst)",
        text,
    )
    assert len(accesses) == len(re.findall(r"atomicrmw|load atomic|store atomic", text))
    assert accesses == [
        # The caller.
        ("atomicrmw xchg", "taken", "acquire"),
        ("atomicrmw add", "epoch", "seq_cst"),
        ("load atomic", "asleep", "seq_cst"),
        ("store atomic", "asleep", "seq_cst"),
        ("atomicrmw add", "epoch", "seq_cst"),
        ("load atomic", "inside", "seq_cst"),
        ("atomicrmw xchg", "status", "monotonic"),  # after `inside` is acquired
        ("store atomic", "taken", "release"),
        # One of OpenMP's threads, whose barrier orders it.
        ("atomicrmw or", "status", "monotonic"),
        # A worker.
        ("atomicrmw add", "workers", "monotonic"),
        ("load atomic", "epoch", "monotonic"),  # only a hint: it is read again after entering
        ("atomicrmw add", "inside", "seq_cst"),
        ("load atomic", "epoch", "seq_cst"),
        ("atomicrmw or", "status", "monotonic"),  # before `inside` is released
        ("atomicrmw sub", "inside", "release"),
        ("store atomic", "asleep", "seq_cst"),
        ("load atomic", "epoch", "seq_cst"),
        # Either, claiming an index.
        ("load atomic", "cursor", "monotonic"),
        ("atomicrmw add", "cursor", "monotonic"),
    ]
    assert not re.search(r"(load|store) i\d+.* ptr %(taken|epoch|inside|status|asleep)\.at", text)
    assert {"ldar", "stlr", "ldaxr", "stlxr", "isb"} <= set(emit_assembly(text, ARM).split())
