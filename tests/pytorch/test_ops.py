"""Converters and their gradients against eager. PyTorch's whole OpInfo suite is run apart: see the docs."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from tests.pytorch.comparing import assert_as_eager, compiled, leaf

INDEX = torch.tensor([[2, 0, 1], [1, 1, 3]])


def pointwise(x, y):
    positive = x.abs() + 0.5
    return (
        *(
            f(x)
            for f in (F.gelu, F.silu, F.relu, F.hardswish, F.softplus, torch.sigmoid, torch.tanh, torch.sign)
        ),
        *(f(positive) for f in (torch.log2, torch.rsqrt, torch.reciprocal)),
        F.gelu(x, approximate="tanh"),
        torch.lerp(x, y, 0.7) + torch.addcdiv(x, y, positive, value=3) - torch.sub(x, y, alpha=2),
        torch.where(x > y, x % 0.7, y).clamp(-0.5, 0.5),
        torch.div(x.detach(), y.detach(), rounding_mode="floor"),
        (x.detach() * 9).long() // 2 + (x > 0),
    )


def reductions(x):
    found = x.sum(1), x.mean((0, 2), True), x.amax(-1), *torch.var_mean(x, 1), x.logsumexp(0), *x.max(1)
    return (
        *found,
        x.softmax(1),
        x.log_softmax(-1),
        x.cumsum(1),
        *x.topk(2),
        *x.sort(1),
        x.argmin(),
        (x > 0).any(1),
        (x.abs() * 9).byte().all(1),
        (x.abs() * 9).byte().any(()),
    )


def movement(x):
    written = x.clone()
    written[:, 1::2] = x[:, :2] * 2
    written[1] = 3
    return (
        torch.cat([x[:, 1:], x.flip(1)[:, ::2]], 1).transpose(0, 2) + 1,
        torch.stack(x.unbind(0), 1).repeat(2, 1, 1),
        F.pad(x, (2, -1, 0, 1), value=0.5),
        x.diagonal(1, 1, 2) * 2,
        x.unfold(2, 2, 1).sum(-1).tril(),
        written,
    )


def indexing(x):
    return (
        F.embedding(INDEX, x, padding_idx=1),
        x.gather(1, INDEX),
        x.scatter_add(0, INDEX, x[:2, :3]),
        x[INDEX, -INDEX] + x[:, INDEX[0]].sum(),
        x.index_put((INDEX[1],), x[:3], accumulate=True),
        F.cross_entropy(x, torch.tensor([1, -100, 4, 0]), weight=torch.arange(5.0)),
    )


def normalisations(x, scale, bias):
    return (
        F.layer_norm(x.transpose(1, 3), (6,), scale, bias),
        F.group_norm(x, 2, scale, bias),
        F.batch_norm(x, None, None, scale, bias, training=True),
        F.batch_norm(x, bias.detach(), scale.detach().exp(), scale, bias),
        F.rms_norm(x, x.shape[2:]),
    )


def pooling(x):
    return (
        *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool2d(x[0], (2, 3), 1, dilation=2),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.max_pool2d(x[:1, :1], 2),
        F.avg_pool2d(x, 2, 3),
        F.adaptive_avg_pool2d(x, (4, 3)),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    )


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (pointwise, [(5, 7), (7,)]),
        (reductions, [(3, 4, 5)]),
        (movement, [(3, 4, 5)]),
        (indexing, [(4, 5)]),
        (normalisations, [(3, 6, 4, 5), (6,), (6,)]),
        (pooling, [(2, 3, 8, 9)]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_results_and_gradients(function, shapes):
    assert_as_eager(function, *(leaf(*shape) for shape in shapes), rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize(
    ("function", "filters", "settings"),
    [
        (F.conv2d, (6, 4, 3, 3), {"stride": 2, "padding": 1}),
        (F.conv2d, (6, 2, 3, 2), {"padding": (3, 0), "dilation": (1, 2), "groups": 2}),
        (F.conv2d, (8, 1, 3, 3), {"stride": (3, 1), "groups": 4}),
        (F.conv_transpose2d, (4, 3, 3, 2), {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}),
    ],
)
def test_convolutions(function, filters, settings):
    count = filters[0] if function is F.conv2d else filters[1] * settings["groups"]
    arguments = leaf(2, 4, 8, 7), leaf(*filters), leaf(count)
    assert_as_eager(lambda *x: function(*x, **settings), *arguments, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("exact", [False, True])
def test_layers_large_enough_for_blocked_sums_and_winograds_method(exact):
    def function(image, filters, weights):
        return F.linear(F.conv2d(image, filters / 24, padding=1).flatten(2).mT, weights / 8) / 50

    arguments = leaf(3, 64, 30, 29), leaf(64, 64, 3, 3), leaf(40, 64)
    through = compiled(function, exact=exact, verify=True)
    assert_as_eager(function, *arguments, through=through, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_attention_at_lengths_that_change(kind):
    def attend(queries, keys, values, mask):
        hiding = {"is_causal": True} if kind == "causal" else {"attn_mask": mask}
        return F.scaled_dot_product_attention(queries, keys, values, enable_gqa=True, **hiding)

    for length in (70, 9):
        mask = torch.rand(2, 1, length, length + 3) < 0.7
        mask[0, 0, 1] = False  # a query that sees nothing
        queries, keys, values = leaf(2, 6, length, 20), leaf(2, 3, length + 3, 20), leaf(2, 3, length + 3, 20)
        assert_as_eager(attend, queries, keys, values, mask)


def test_an_index_out_of_range_is_an_error_that_names_its_module():
    model = compiled(torch.nn.Sequential(torch.nn.Embedding(4, 3)))
    for wrong in (4, -1):
        with pytest.raises(Exception, match=r'"0/embedding.*an index is out of range'):
            model(torch.tensor([0, wrong]))


def test_max_pooling_points_at_the_first_of_equal_values_and_the_last_of_nans():
    x = torch.tensor([[[[torch.nan, 1, 3, 3], [torch.nan, 2, 3, 0]]]])
    pool = partial(F.max_pool2d, kernel_size=2, return_indices=True)
    torch.testing.assert_close(compiled(lambda x: pool(x))(x), pool(x), equal_nan=True)
