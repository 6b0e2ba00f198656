import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.errors import FarmError
from farm.ir import Symbol
from farm.ir.dim_text import dim_text, parse_dim
from farm.ir.dims import at_most, bounds, common_factor, exact_quotient, maximum, minimum, substitute

A, B, C = Symbol("a", 0, 7), Symbol("b", 1, 12), Symbol("c", 2)
POINTS = st.fixed_dictionaries({A: st.integers(0, 7), B: st.integers(1, 12), C: st.integers(2, 500)})
DIVISORS = st.sampled_from([2, 3, 4, 8, 12, B, C, B * 4, B * C, A + 1])
ON_INTEGERS = {minimum: min, maximum: max}
TREES = st.recursive(
    st.sampled_from([A, B, C]) | st.integers(-6, 16),
    lambda tree: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul, minimum, maximum]), tree, tree)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), tree, DIVISORS)
    ),
    max_leaves=7,
)


def symbolic(tree):
    return tree[0](*map(symbolic, tree[1:])) if isinstance(tree, tuple) else tree


def plain(tree, point):
    if not isinstance(tree, tuple):
        return eval(str(tree), {symbol.name: value for symbol, value in point.items()})
    return ON_INTEGERS.get(tree[0], tree[0])(*(plain(part, point) for part in tree[1:]))


@settings(max_examples=400)
@given(TREES, POINTS)
def test_normal_form_keeps_the_value(tree, point):
    dim, value = symbolic(tree), plain(tree, point)
    assert substitute(dim, point) == value
    assert bounds(dim)[0] <= value <= bounds(dim)[1]
    assert parse_dim(dim_text(dim), {symbol.name: n for symbol, n in point.items()}) == value


@settings(max_examples=300)
@given(TREES, TREES, POINTS)
def test_what_is_proved_is_true(left, right, point):
    a, b, x, y = symbolic(left), symbolic(right), plain(left, point), plain(right, point)
    assert not at_most(a, b) or x <= y
    if (quotient := exact_quotient(a, b)) is not None:
        assert substitute(quotient, point) * y == x
    if factor := substitute(common_factor(a, b), point):
        assert x % factor == y % factor == 0


def test_equal_formulas_have_one_form():
    assert (A + B) * C == C * B + A * C
    assert B * C // B == C
    assert C // 4 * 4 + C % 4 == C
    assert (C * 8 + A) // 8 == C
    assert minimum(512, B) == B


@pytest.mark.parametrize("text", ["", "d", "a +", "a ** 2", "1.5", "abs(a)", "a" + " + a" * 100_000])
def test_other_text_is_refused(text):
    with pytest.raises(FarmError):
        parse_dim(text, {"a": A})


def test_a_long_sum_is_read_and_a_product_that_explodes_is_not():
    symbols = {f"s{n}": Symbol(f"s{n}") for n in range(1000)}
    assert parse_dim(" + ".join(symbols), symbols) == sum(symbols.values())
    with pytest.raises(FarmError):
        parse_dim("*".join(f"({name} + 1)" for name in symbols), symbols)


def test_a_long_sum_of_minima_is_compared_quickly():
    sizes = [Symbol(f"s{n}") for n in range(90)]
    assert not at_most(sum(minimum(size, 300) for size in sizes), sizes[0])


def test_a_chain_of_halvings_is_one_division():
    size = C
    for _ in range(5):
        size = (size + 1) // 2
    assert size == (C + 31) // 32
