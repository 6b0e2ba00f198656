import numpy as np
import pytest

from farm.compiler.codegen.llvm import emit_object
from farm.errors import FarmError
from farm.runtime.call import call_kernel
from farm.runtime.loader import Image, undefined_symbols
from farm.runtime.targets import TARGETS, runnable_targets
from tests.runtime.programs import HOST, code

CONSTANTS_AND_CALLS = """
@table = private constant <8 x double> <double 1.0, double 2.0, double 3.0, double 4.0,
                                        double 5.0, double 6.0, double 7.0, double 8.0>, align 64
define double @halve(double %x) {
  %y = fmul double %x, 0.5
  ret double %y
}
define i32 @farm_kernel(ptr %buffers, ptr %dims, ptr %context) {
  %out = load ptr, ptr %buffers
  %table = load volatile <8 x double>, ptr @table, align 64
  store <8 x double> %table, ptr %out, align 8
  %math.at = getelementptr ptr, ptr %context, i64 5
  %math = load ptr, ptr %math.at
  %exp = load ptr, ptr %math
  %half = call double @halve(double 3.0)
  %first = call double %exp(double %half)
  store double %first, ptr %out
  ret i32 0
}
"""


@pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.name)
def test_constants_local_calls_and_the_maths_table_are_reachable(target):
    out = np.zeros(8)
    call_kernel(emit_object(CONSTANTS_AND_CALLS, target), target, [], [out])
    np.testing.assert_allclose(out, [np.exp(1.5), 2, 3, 4, 5, 6, 7, 8], rtol=1e-15)


def test_call_kernel_gives_scratch_and_reports_a_bad_index():
    table, out = np.arange(10, 15), np.zeros(4, np.int64)
    call_kernel(code().kernels["gather"], HOST, [table, np.array([4, 0, 2, 2])], [out], [4, 5])
    assert out.tolist() == [14, 10, 12, 12]
    with pytest.raises(FarmError, match="index is out of range"):
        call_kernel(code().kernels["gather"], HOST, [table, np.array([4, 5, 2, 2])], [out], [4, 5])


def test_undefined_symbols_are_named():
    artifact = emit_object("declare void @puts()\ndefine void @f() {\ncall void @puts()\nret void\n}", HOST)
    assert undefined_symbols(artifact) == ["puts"]
    with pytest.raises(FarmError, match="undefined symbols puts"):
        Image([artifact], HOST)


@pytest.mark.parametrize("target", [x for x in TARGETS.values() if not x.is_gpu], ids=lambda x: x.name)
def test_the_runner_needs_no_symbol(target):
    assert undefined_symbols(code(target).runner) == []


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:18] + b"\xf3\0" + data[20:], "ELF machine 243"),
        (lambda data: data[:-10], "truncated"),
        (lambda data: b".version 8.0", "not a 64-bit ELF"),
        (lambda data: emit_object("@counter = global i64 1", HOST), "writable"),
    ],
)
def test_other_objects_are_refused(spoil, message):
    with pytest.raises(FarmError, match=message):
        Image([spoil(code().runner)], HOST)
