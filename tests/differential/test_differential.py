"""A few of the random models of `python -m tests.differential`."""

import pytest

from tests.differential.cases import check_seed


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_random_models_match_onnx_runtime(first):
    for seed in range(first, first + 10):
        check_seed(seed)
