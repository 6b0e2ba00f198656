import pytest

from farm.compiler.codegen.builder import Function
from farm.ir import DType
from farm.runtime.targets import TARGETS


@pytest.fixture
def f():
    return Function("void @f(ptr %x, ptr %y)", TARGETS["x86-64-v3"])


def load(f, name):
    return f.read(name, DType.INT32, 1, f"load i32, ptr %{name}")


def store(f, name):
    f.write(name, f"store i32 0, ptr %{name}")


def test_a_load_is_shared_until_its_memory_is_written(f):
    x, y = load(f, "x"), load(f, "y")
    assert load(f, "x") is x
    store(f, "x")
    assert load(f, "x") is not x and load(f, "y") is y


def test_a_load_stays_only_in_the_loops_that_write_its_memory(f):
    trips, before = f.constant(4, DType.INT64), load(f, "x")
    with f.loop(trips, writes=["x"]), f.loop(trips):
        inside = load(f, "x")
        assert (inside.region.depth, load(f, "y").region.depth) == (1, 0)
    after = load(f, "x")
    assert after not in (before, inside) and after.region.depth == 0


def test_a_conditional_store_and_a_barrier_each_begin_a_version(f):
    first = load(f, "x")
    with f.when(first > 0):
        store(f, "x")
    second = load(f, "x")
    f.barrier("fence seq_cst")
    assert len({first, second, load(f, "x")}) == 3 and second.region.depth == 0


def test_a_loop_must_declare_its_stores(f):
    with pytest.raises(AssertionError, match="does not declare"), f.loop(f.constant(4, DType.INT64)):
        store(f, "x")
