"""No elementwise op makes LLVM abort, and if LLVM does abort, only its kernel fails."""

import os
import random

import numpy as np
import pytest

import farm
from farm import ops
from farm.compiler import cpu
from farm.compiler.codegen.llvm import emit_object
from farm.ir import DType, Graph
from farm.runtime.targets import TARGETS
from farm.workers.llvm_process import isolated
from tests.batch_inputs import dense_model
from tests.compiler.elementwise_builds import cases, failures, widths
from tests.compiler.kernels import HOST, run_formula, tensor
from tests.gpu.graphs import Emulated

# An x86 has no way to select an Arm instruction, nor an Arm an x86's, and LLVM's answer is to abort.
FATAL = """define void @f() {
  call void @llvm.aarch64.isb(i32 15)
  call void @llvm.x86.sse2.pause()
  ret void
}"""
SOUND = "define void @f() { ret void }"


@pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))
def test_a_sample_of_ops_builds(target):
    rng, every = random.Random(target.name), [case for dtype in DType for case in cases(dtype)]
    for lanes in widths(target):
        assert failures(rng.sample(every, 20), lanes, target) == []


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8])
def test_a_mask_becomes_four_bytes_on_a_gpu(dtype):
    x, values = tensor(68), np.arange(-34, 34, dtype=np.float32)
    chosen = ops.where(x < 3, ops.constant(1, dtype), ops.constant(0, dtype))
    cast, selected = Emulated(Graph((x,), (ops.cast(x > 0, dtype), chosen)))(values)
    np.testing.assert_array_equal(cast, values > 0)
    np.testing.assert_array_equal(selected, values < 3)


def test_a_long_chain_of_indices():
    def chain(table, index):
        for _ in range(70):
            index = ops.Gather(0, ops.OutOfRange.ERROR)(table, index)
        return index

    assert run_formula(chain, HOST, (np.arange(9) + 1) % 9, np.array([0, 1])).tolist() == [70 % 9, 71 % 9]


def test_a_long_chain_of_functions_under_a_deep_caller():
    def chain(x):
        for _ in range(100):
            x = ops.Tanh(x)
        return ops.Floor(x)

    def nested(depth):
        return nested(depth - 1) if depth else run_formula(chain, HOST, np.float32([-1, 1]))

    assert nested(300).tolist() == [-1, 0]


def test_an_abort_fails_the_compile_and_not_its_caller(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "emit_module", lambda *_: FATAL)
        patch.setenv("FARM_HOME", str(tmp_path / "other"))
        with pytest.raises(farm.FarmError, match="LLVM died") as caught:
            farm.compile(dense_model()[0])
    assert "Cannot select" in str(caught.value)
    farm.compile(dense_model()[0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_gives_the_same_code_and_is_not_shared_by_a_fork():
    expected = emit_object(SOUND, HOST)
    with isolated():
        assert emit_object(SOUND, HOST) == expected
    if not (forked := os.fork()):
        try:
            with isolated():
                emit_object(FATAL, HOST)
        finally:
            os._exit(0)
    os.waitpid(forked, 0)
    with isolated():
        assert emit_object(SOUND, HOST) == expected
