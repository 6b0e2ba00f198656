"""What `torch.compile` keeps besides values: strides, aliases, mutation, sizes, seeds and the safety net."""

import copy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn import functional as F

import farm
from farm import ops
from farm.client.torch import compiling
from farm.formats.torch import versions
from farm.formats.torch.layouts import Layout
from farm.ir import DType, Graph, TensorType, parameter
from tests.pytorch.comparing import assert_as_eager, compiled, leaf, record_graphs
from tests.runtime.test_profile import model as onnx_model

LAYOUTS = {
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "sliced": lambda: torch.randn(3, 4, 6, 12)[1:, :3, 2:, 1:11:2],
    "expanded": lambda: torch.randn(2, 1, 4, 1).expand(2, 3, 4, 5),
    "overlapping": lambda: torch.randn(2, 3, 8).unfold(2, 5, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_any_layout_goes_in_and_eagers_comes_out(layout, dynamic):
    def function(x):
        return x * 2, x.sum(1), x.clone(), x[1].mT

    assert_as_eager(function, LAYOUTS[layout](), through=compiled(function, dynamic))


@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 2, 3, 4, 8, 12, 24])), max_size=4))
def test_a_layout_reads_what_its_strides_say(axes):
    shape, strides = tuple(size for size, _ in axes), tuple(step for _, step in axes)
    layout = Layout(shape, strides)
    memory = parameter(TensorType(DType.INT64, layout.memory))
    numbers = torch.arange(memory.type.size)
    [found] = ops.evaluate(Graph((memory,), (layout.view(memory),)), [numbers.numpy().reshape(layout.memory)])
    assert found.tolist() == torch.arange(400).as_strided(shape, strides).tolist()
    if layout.is_dense:
        assert sorted(found.ravel()) == numbers.tolist()


def test_outputs_share_memory_exactly_as_in_eager():
    def function(x):
        y = x.exp()
        return y, y.t(), y[1, 1:], x.exp(), x.view(-1)[2:], x.clone(), y.view(torch.int32), x.shape[0], None

    assert_as_eager(function, torch.randn(4, 4)[1:])


@pytest.mark.parametrize("layout", ["channels last", "sliced"])
def test_inputs_are_written_to(layout):
    def function(x, cache, row):
        old = x + 0
        x.mul_(2).add_(1)
        cache[1] = row
        return old, x

    assert_as_eager(function, LAYOUTS[layout](), torch.randn(3, 5), torch.randn(5))


def test_inputs_that_overlap_are_written_to():
    def function(a, b):
        a.add_(1)
        return a + b

    x, y = torch.arange(6.0), torch.arange(6.0)
    torch.testing.assert_close(compiled(function)(x[:4], x[2:]), function(y[:4], y[2:]))
    torch.testing.assert_close(x, y)


def test_rows_that_come_to_overlap_are_read_right():
    function, memory = compiled(lambda x: x * 2, True), torch.arange(40.0)
    for x in (memory[:36].view(4, 9)[:, :5].detach(), memory[:16].unfold(0, 7, 3).detach()):
        torch.testing.assert_close(function(x), x * 2)


def test_tensors_that_no_guard_covers_may_lie_in_any_way():
    x, w = leaf(4, 6), leaf(6, 3)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        assert_as_eager(lambda x, w: x @ w, x, w)
    [zeros] = torch.autograd.grad(compiled(torch.sin)(x).sgn().sum(), x)  # from a gradient with no memory
    assert not zeros.any()
    sliced = torch.randn(4, 12)[:, ::2]
    assert_as_eager(lambda x, rows, w: x.slice_scatter(rows, 0, 0, 2) @ w, sliced, torch.randn(2, 6), w)


@torch.library.custom_op("tests::unlike_its_fake", mutates_args=())
def unlike_its_fake(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype).T.contiguous().T


unlike_its_fake.register_fake(lambda x, _: torch.empty_like(x))


@pytest.mark.filterwarnings("ignore:Kernel Farm")
def test_an_eager_result_is_checked_against_its_fake():
    function, x = compiled(lambda *x: unlike_its_fake(*x)[1] + 0, strict=False), torch.randn(3, 5)
    torch.testing.assert_close(function(x, torch.float32), x[1])
    with pytest.raises(farm.FarmError, match=r"is torch.float16\[3, 5\] on cpu, but was traced as"):
        function(x, torch.float16)


def network():
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(128, 5))


def test_training_follows_eager_and_new_sizes_and_rates_build_nothing(monkeypatch):
    graphs, losses, first = record_graphs(monkeypatch), [], network()
    batches = [(torch.randn(n, 3, 8, 8), torch.randint(5, (n,))) for n in range(4, 10)]
    for model, wrap in ((copy.deepcopy(first), lambda f: f), (first, compiled)):
        optimiser = torch.optim.AdamW(model.parameters(), torch.tensor(1e-3))
        forward, step, counts = wrap(model), wrap(optimiser.step), []
        for x, labels in batches:
            optimiser.zero_grad()
            (loss := F.cross_entropy(forward(x), labels)).backward()
            step()
            optimiser.param_groups[0]["lr"] *= 0.9
            losses.append(loss.item())
            counts.append(len(graphs))
        losses.append(model[1].running_var.sum().item())
    assert losses[7:] == pytest.approx(losses[:7], abs=1e-5)
    assert counts == [3, 5, 5, 5, 5, 5]
    assert graphs[1][0].title == "torch.compile: Sequential.forward (backward)"


def test_a_graph_is_traced_once_for_each_set_of_options(monkeypatch):
    def function(x):
        return F.dropout(x, 0.0) * torch.tensor([1.0, 2.0, 3.0]), x[1:].sum(1).exp(), None

    read, reads = compiling.read_part, []
    monkeypatch.setattr(compiling, "read_part", lambda *x, **y: reads.append(y["exact"]) or read(*x, **y))
    for exact, rows in ((False, 5), (False, 8), (True, 5)):
        torch.compiler.reset()
        assert_as_eager(function, leaf(rows, 3), through=compiled(function, True, exact=exact))
    assert reads == [False, False, True, True]


def test_a_retained_graph_runs_backward_again():
    x = leaf(4, 6)
    y = compiled(lambda x: (x @ x.T).tanh().square().sum())(x)
    first, second = (torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_a_float_that_changes_is_compiled_for_once(monkeypatch):
    graphs, function, x = record_graphs(monkeypatch), compiled(lambda x, rate: x - rate * x), torch.randn(3)
    for rate in (0.1, 0.2, 0.3, 0.4):
        torch.testing.assert_close(function(x, rate), x - rate * x)
    assert len(graphs) == 2


def test_autocast_rounds_as_eager_does():
    def function(x, weights):
        with torch.autocast("cpu"):
            return F.layer_norm(F.gelu(x @ weights), (6,)), (x @ weights).softmax(1)

    assert_as_eager(function, leaf(5, 8), leaf(8, 6), rtol=2e-2, atol=4e-2)


def test_dropout_follows_the_seed():
    function, x = (
        compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))),
        torch.ones(4000).requires_grad_(),
    )
    runs = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        runs.append(function(x))
    (first, second), (later, _), (again, _) = runs
    assert torch.equal(first, again) and not torch.equal(first, later) and not torch.equal(first, second)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3]) and 900 < (first == 0).sum() < 1100
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_each_module_has_its_own_weights_and_sees_them_change(freeze, monkeypatch):
    graphs, x, models = (
        record_graphs(monkeypatch),
        torch.randn(2, 3, 8, 8),
        [network().eval() for _ in range(2)],
    )
    for model in (*models, *models):
        torch.testing.assert_close(compiled(model, freeze=freeze)(x), model(x))
    models[0].load_state_dict(models[1].state_dict())
    torch.testing.assert_close(compiled(models[0], freeze=freeze)(x), models[1](x))
    assert [bool(bundle.weights) for _, bundle in graphs] == ([True] * 3 if freeze else [False])


@torch.inference_mode()
def test_weights_that_have_no_version_are_not_frozen():
    x, model, other = torch.randn(2, 5), nn.Linear(5, 4), nn.Linear(5, 4)
    (function := compiled(model, freeze=True))(x)
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(function(x), other(x))


def test_what_we_lack_is_left_to_eager_with_one_warning(monkeypatch):
    def function(x):
        spectrum = torch.fft.rfft(x.sin()).abs()
        return torch.linalg.svdvals(x.exp()).sum() + spectrum.lgamma().t()

    monkeypatch.setattr(compiling, "_warned", set())
    x = leaf(4, 6)
    with pytest.warns(UserWarning, match=r"leaves these ops to PyTorch: .*_linalg_svd.*lgamma"):
        assert_as_eager(function, x, through=compiled(function, strict=False))
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Kernel Farm")
        compiled(function, strict=False)(x)
    with pytest.raises(BackendCompilerFailed, match=r"(?s)cannot compile .*aten.lgamma.*complex64"):
        compiled(function)(x)


def test_other_devices_and_sizes_from_data_are_left_to_eager():
    def function(x, elsewhere):
        return (x * 2)[x > 0].exp().sum(), elsewhere + 1

    x, elsewhere = torch.randn(9), torch.empty(3, device="meta")
    with warnings.catch_warnings(action="ignore"):
        total, other = torch.compile(function, backend="farm", fullgraph=True)(x, elsewhere)
    torch.testing.assert_close(total, function(x, elsewhere)[0])
    assert other.is_meta
    with pytest.raises(BackendCompilerFailed, match="a tensor is on meta"):
        compiled(lambda x: x + 1)(elsewhere)


def test_a_layer_norm_is_the_kernel_that_onnx_gives(monkeypatch):
    text = "g (float[4, 24] x) => (float[4, 24] y) { y = LayerNormalization(x, scale, bias) }"
    norm, graphs = nn.LayerNorm(24), record_graphs(monkeypatch)
    with torch.no_grad():
        compiled(norm)(torch.randn(4, 24))
        farm.compile(onnx_model(text, scale=norm.weight.numpy() + 1, bias=norm.bias.numpy()))
    [ours], [theirs] = ([x.kernel for x in bundle.plan.main.launches] for _, bundle in graphs)
    assert ours == theirs


@pytest.mark.parametrize(
    ("options", "message"), [({"frozen": True}, "is unknown"), ({"strict": "no"}, "True or")]
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(lambda x: x + 1, backend="farm", options=options)(torch.ones(1))


@pytest.mark.parametrize(
    ("installed", "message"), [("2.6.0", "too old"), ("3.1.0+cpu", "does not fit torch 3.1")]
)
def test_a_torch_that_does_not_fit_is_named(installed, message, monkeypatch):
    monkeypatch.setattr(versions, "version", lambda _: installed)
    with pytest.raises(farm.FarmError, match=f"(?s){message}.*install torch 2.13"), versions.private_api():
        from torch import no_such_name  # noqa: F401


def test_loops_run_on_torchs_threads():
    x, function = torch.randn(512, 512), compiled(lambda x: x.exp() @ x)
    expected = function(x)
    torch.set_num_threads(3)
    x.exp()
    before = {*Path("/proc/self/task").iterdir()}
    assert torch.equal(function(x), expected)
    assert {*Path("/proc/self/task").iterdir()} <= before


def test_the_example_fine_tunes_with_no_compiler_and_profiles_by_module():
    example = Path(__file__).parents[2] / "examples" / "fine_tune.py"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")
        done = subprocess.run([sys.executable, example, "--profile"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = (
        int(line.split()[-1].rstrip("%")) for line in done.stdout.splitlines() if "accuracy" in line
    )
    assert before < 50 and after > 90
    assert "encoder.layers.0.linear1/addmm" in done.stderr
