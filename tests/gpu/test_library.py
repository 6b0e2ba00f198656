"""The GPU's float64 functions, run on this CPU, against the C library's in extended precision."""

import ctypes
import itertools
import math

import llvmlite.binding as llvm
import numpy as np
import pytest

from farm.compiler.gpu.library import definitions
from farm.runtime.abi import MATH_FUNCTIONS
from tests.gpu.graphs import GPUS

BINARY = ("pow", "fmod", "atan2")
UNARY = [name for name in MATH_FUNCTIONS if name not in BINARY]
MAX_ULP = 4
COUNT = 20_000
LARGEST = np.finfo(np.float64).max
SIZES = [0, 5e-324, 1e-310, 2.0**-1022, 1e-200, 2.0**-53, 0.5, 1 - 2.0**-53, 1, 1 + 2.0**-52, 2, 2.5, 3, 6]
SIZES += [40, 709.78, 709.79, 710.47, 710.48, 745.1, 745.2, 2.0**30, 2.0**53 - 1, 2.0**53, 2.0**60, 1e200]
SPECIAL = np.array([math.nan, *(sign * x for x in (*SIZES, LARGEST, math.inf) for sign in (1.0, -1.0))])

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def module(triple):
    """Every function, each with a caller that maps it over arrays."""
    callers = [
        f"""define void @map_{name}(ptr %xs, ptr %ys, i64 %count) {{
        entry:
          br label %loop
        loop:
          %i = phi i64 [0, %entry], [%next, %loop]
          %px = getelementptr double, ptr %xs, i64 %i
          %py = getelementptr double, ptr %ys, i64 %i
          %x = load double, ptr %px
          %y = load double, ptr %py
          %result = call double @farm_{name}(double %x{", double %y" * (name in BINARY)})
          store double %result, ptr %px
          %next = add i64 %i, 1
          %again = icmp slt i64 %next, %count
          br i1 %again, label %loop, label %done
        done:
          ret void
        }}"""
        for name in MATH_FUNCTIONS
    ]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    parsed = llvm.parse_assembly("\n".join([*definitions(MATH_FUNCTIONS, GPUS[0]), *callers]))
    parsed.triple = triple
    parsed.verify()
    return parsed


@pytest.fixture(scope="module")
def run():
    parsed = module(llvm.get_process_triple())
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_triple(parsed.triple).create_target_machine(features=features, opt=2)
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

    def call(name, x, y=0):
        x, y = (np.array(operand, np.float64) for operand in np.broadcast_arrays(x, y))
        signature(engine.get_function_address(f"map_{name}"))(x.ctypes.data, y.ctypes.data, x.size)
        return x

    return call


def reference(name, *operands):
    if name == "erf":  # NumPy has none
        return np.vectorize(math.erf)(*operands).astype(np.longdouble)
    return getattr(np, name)(*(np.asarray(x, np.longdouble) for x in operands))


def worst_ulp(run, name, *operands):
    """Also checks that NaN, infinities and signs, those of zeros too, are C's."""
    actual, precise = run(name, *operands), reference(name, *operands)
    expected = precise.astype(np.float64)
    finite, number = np.isfinite(expected), ~np.isnan(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_equal(np.signbit(actual[number]), np.signbit(expected[number]))
    np.testing.assert_array_equal(actual[precise == 0], 0)
    ulp = np.spacing(np.minimum(np.abs(expected[finite]), LARGEST / 2))
    return np.max(np.abs(actual[finite] - precise[finite]) / ulp)


def samples(seed):
    """Every exponent, the ranges where the functions change method, and both sides of 1."""
    rng = np.random.default_rng(seed)
    sizes = [
        rng.integers(0, 0x7FF << 52, COUNT).view(np.float64),
        rng.integers(0, 1 << 52, COUNT).view(np.float64),
        2 ** rng.uniform(-64, 64, COUNT),
        *(rng.uniform(0, top, COUNT) for top in (1, 2, 7, 50, 760)),
        1 + rng.choice([-1, 1], COUNT) * 2 ** rng.uniform(-53, 0, COUNT),
    ]
    return rng.permutation(np.concatenate(sizes)) * rng.choice([-1, 1], len(sizes) * COUNT)


@pytest.mark.parametrize("name", UNARY)
def test_one_operand(run, name):
    assert worst_ulp(run, name, np.concatenate([SPECIAL, samples(0)])) <= MAX_ULP


@pytest.mark.parametrize("name", BINARY)
def test_two_operands(run, name):
    limit = 0 if name == "fmod" else MAX_ULP
    assert worst_ulp(run, name, *np.meshgrid(SPECIAL, SPECIAL)) <= limit
    assert worst_ulp(run, name, samples(1), samples(2)) <= limit


def test_powers_from_underflow_to_overflow(run):
    x = samples(3)
    y = np.random.default_rng(4).uniform(-750, 715, x.size) / np.log(np.abs(x))
    assert worst_ulp(run, "pow", x, np.where(x < 0, np.round(y), y)) <= MAX_ULP


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_next_to_quarter_turns(run, name):
    quarters = np.round(2 ** np.random.default_rng(5).uniform(0, 45, COUNT))
    nearest = (quarters * np.arccos(np.longdouble(0))).astype(np.float64)
    nearest_of_all = 6381956970095103 * 2.0**797
    assert worst_ulp(run, name, np.append(nearest, nearest_of_all)) <= MAX_ULP


def test_powers_that_float64_holds_are_exact(run):
    cases = [(x, y) for x, y in itertools.product(range(-300, 301), range(54)) if abs(x**y) <= 2**53]
    assert run("pow", *np.transpose(cases)).tolist() == [x**y for x, y in cases]
    exponents, roots, x = np.arange(-1074, 1024), np.arange(COUNT), samples(6)
    np.testing.assert_array_equal(run("pow", 2, exponents), np.ldexp(1.0, exponents))
    np.testing.assert_array_equal(run("pow", roots**2, 0.5), roots)
    np.testing.assert_array_equal(run("pow", x, 1), x)


def test_limits_are_exact(run):
    assert [run(name, 0) for name in ("exp", "cos", "cosh")] == [1, 1, 1]
    assert [run(name, -math.inf) for name in ("expm1", "tanh", "erf", "atan")] == [-1, -1, -1, -math.pi / 2]
    assert [run("acos", -1), run("asin", 1), run("atan", 1)] == [math.pi, math.pi / 2, math.pi / 4]


def test_each_name_is_defined_once_in_a_fixed_order():
    both, exp, sin = (definitions(names, GPUS[0]) for names in (["sin", "exp", "sin"], ["exp"], ["sin"]))
    assert both == [*exp, *sin]


def test_the_ptx_needs_no_library_and_no_local_memory():
    parsed = module("nvptx64-nvidia-cuda")
    ptx = llvm.Target.from_triple(parsed.triple).create_target_machine(cpu="sm_80").emit_assembly(parsed)
    assert all(f"farm_{name}" in ptx for name in MATH_FUNCTIONS)
    assert ".extern" not in ptx
    assert ".local" not in ptx
