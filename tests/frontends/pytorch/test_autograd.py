"""`torch.compile(backend="nox")` under autograd gives eager torch's gradients."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch._dynamo import graph_break
from torch.nn import functional as T
from torch.utils.checkpoint import checkpoint

import nox
from tests.frontends.pytorch.autograd_support import assert_as_eager, compiled, leaves
from tests.frontends.pytorch.support import model_of


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Each graph that gets compiled."""
    found, compile = [], nox.compile

    @functools.wraps(compile)
    def watched(graph, **options):
        found.append(graph)
        return compile(graph, **options)

    monkeypatch.setattr(nox, "compile", watched)
    torch.compiler.reset()
    torch.manual_seed(0)
    return found


def assert_trains_alike(model, batches, optimiser=None, dynamic=True, **options):
    """The model returns its loss. Its buffers are compared too."""
    twin = copy.deepcopy(model)
    fast, found = compiled(twin, dynamic, **options), []
    for each, call in ((twin, fast), (model, model)):
        step, losses = (optimiser or functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9))(each.parameters()), []
        for batch in batches:
            step.zero_grad()
            losses.append(call(*batch))
            losses[-1].backward()
            step.step()
        found.append((losses, each.state_dict()))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    return twin, fast


def classifier(*layers):
    def forward(self, x, labels):
        return T.cross_entropy(self.layers(x), labels, ignore_index=2, label_smoothing=0.1)

    return model_of(forward, layers=nn.Sequential(*layers)).train()


def batches(sizes, *shape):
    return [(torch.randn(n, *shape), torch.arange(n) % 3) for n in sizes]


@pytest.mark.parametrize("freeze", [False, True])
def test_steps_of_an_optimiser_compile_nothing_more(freeze, graphs):
    model = classifier(nn.Linear(4, 8).requires_grad_(False), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3))
    adam = functools.partial(torch.optim.AdamW, eps=1e-3, fused=True)
    assert_trains_alike(model, batches((7, 5, 8, 6), 4), adam, freeze=freeze, backend="c")
    assert len(graphs) == 2


def test_a_frozen_layer_is_a_constant_of_both_passes_until_it_changes(graphs):
    model, (x,) = nn.Linear(4, 8).double().requires_grad_(False), leaves((3, 4))
    fast = compiled(model, freeze=True)
    assert_as_eager(fast, model, x)
    assert [len(graph.inputs) for graph in graphs] == [1, 1]
    model.weight.mul_(2)
    assert_as_eager(fast, model, x)


@pytest.mark.parametrize("freeze", [False, True])
def test_training_and_evaluation_take_turns(freeze):
    model, data = classifier(nn.Linear(4, 3), nn.BatchNorm1d(3)), batches((5, 5), 4)
    twin = copy.deepcopy(model)
    found = []
    for each, call in ((twin, compiled(twin, freeze=freeze)), (model, model)):
        optimiser, losses = torch.optim.SGD(each.parameters(), 0.1, fused=True), []
        for batch in data * 2:
            each.train()
            call(*batch).backward()
            optimiser.step()
            with torch.no_grad():
                losses.append(call(*batch))
                each.eval()
                losses.append(call(*batch))
        found.append((losses, each.state_dict()))
    torch.testing.assert_close(*found)


def test_frozen_weights_follow_training_in_eager_torch():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.randn(5, 4)
    fast, optimiser = compiled(model, freeze=True), torch.optim.Adam(model.parameters(), 0.1, fused=True)
    for _ in range(3):
        model.train()(x).exp().sum().backward()
        optimiser.step()
        optimiser.zero_grad()
        with torch.no_grad():
            torch.testing.assert_close(model.eval()(x), fast(x))


def test_frozen_weights_follow_a_loop_with_no_optimiser():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.randn(5, 4)
    fast = compiled(model, freeze=True)
    for needs_gradients in (False, False, True, True):
        with torch.set_grad_enabled(needs_gradients):
            model.train()
            loss = fast(x).exp().sum()
        if needs_gradients:
            for weight, grad in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))):
                weight.data -= 0.1 * grad
        with torch.no_grad():
            torch.testing.assert_close(model.eval()(x), fast(x))


def test_an_input_gets_its_gradient_in_eval_mode():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Tanh()).double()
    model(torch.randn(9, 4).double())
    assert_as_eager(compiled(model.eval().requires_grad_(False)), model, *leaves((5, 4)))


def test_saved_values_outlive_later_calls_and_a_retained_graph():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())
    inputs, found = [torch.randn(n, 4) for n in (3, 4, 20, 3)], []
    for call in (compiled(model, True, backend="c"), model):
        model.zero_grad()
        call(inputs[0]).sum().backward()
        losses = [call(x).sum() for x in inputs]
        for loss in (*losses, losses[1]):
            loss.backward(retain_graph=True)
        found.append([each.grad.clone() for each in model.parameters()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("dynamic", [False, True])
def test_tangents_and_saved_values_may_be_views(dynamic):
    def function(x, w):
        y = (x.t() * 2).exp()
        return y.t()[1:] @ w[::2], y[:, 0].expand(2, -1), x.t(), y

    fast, (x, w) = compiled(function, dynamic, backend="c"), leaves((5, 8), (8, 6))
    tangents = [
        torch.randn(6, 4).double().t(),
        torch.ones(()).double().expand(2, 4),
        *torch.randn(4, 5, 2).double().unbind(2),
    ]
    torch.testing.assert_close(*(torch.autograd.grad(f(x[:, ::2], w), (x, w), tangents) for f in (fast, function)))


def test_gradients_have_their_own_memory():
    a, b, c = leaves(3, 3, 3)
    fast = compiled(lambda a, b, c: (a + b + c.sum()) * 2, backend="c")
    for _ in range(2):
        fast(a, b, c).sum().backward()
    assert [x.grad.tolist() for x in (a, b, c)] == [[4] * 3, [4] * 3, [12] * 3]


def test_results_and_inputs_may_be_written_around_graph_breaks():
    def function(x):
        y = (x * 2).t()[1:]
        graph_break()
        y[0] *= y[1].clone()
        graph_break()
        y[1].sigmoid_()
        return y.sin() if y.sum() > 0 else y.cos()

    assert_as_eager(compiled(function), function, *leaves((3, 4)))


def test_a_buffer_that_the_forward_pass_changes_keeps_its_old_value_for_the_backward():
    def forward(self, x):
        y = (x * self.count.clone()).sin() * (self.count + 1)
        self.count += 1
        return y

    model, (x,) = model_of(forward, count=torch.ones(3)), leaves(3)
    twin = copy.deepcopy(model)
    torch.testing.assert_close(*(torch.autograd.grad((f(x) * f(x)).sum(), x) for f in (compiled(twin), model)))


def test_a_changed_saved_tensor_and_a_double_backward_give_torchs_errors():
    fast, (x,) = compiled(lambda x: x.sin().sum()), leaves(3)
    (slope,) = torch.autograd.grad(fast(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="does not currently support double backward"):
        slope.sum().backward()
    loss = fast(x)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


DROPOUTS = {
    "plain": lambda x: T.dropout(x, 0.75),
    "of channels": lambda x: T.dropout1d(x, 0.75),
    "checkpointed": lambda x: checkpoint(lambda x: T.dropout(x.exp(), 0.75).abs(), x - 1, use_reentrant=False),
    "in attention": lambda x: T.scaled_dot_product_attention(
        *[x.detach()[:, None, None, :]] * 2, x[:, None, None], None, 0.75
    ),
}


@pytest.mark.parametrize("kind", DROPOUTS)
def test_the_backward_pass_uses_the_mask_of_its_own_forward_pass(kind):
    fast, x = compiled(DROPOUTS[kind]), torch.ones(500, 2, requires_grad=True)
    first, second = fast(x), fast(x)
    assert not first.equal(second)
    for y in (first, second):
        assert set(y.flatten().tolist()) == {0, 4} and 180 < y.count_nonzero() < 320
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y.view(500, 2))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_saves_only_the_inputs(use_reentrant):
    def function(x, w):
        return checkpoint(lambda x, w: ((x @ w).tanh() @ w).tanh() @ w, x, w, use_reentrant=use_reentrant)

    inputs, found, saved = leaves((5, 4), (4, 4)), [], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        result = compiled(function)(*inputs)
    assert set(saved) == {x.data_ptr() for x in inputs}
    for y in (result, function(*inputs)):
        y.sum().backward()
        found.append([x.grad for x in inputs])
        inputs[0].grad = inputs[1].grad = None
    torch.testing.assert_close(*found)


def test_a_custom_function_and_a_hook_keep_their_own_backward():
    class Rounding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

    def function(x):
        y = Rounding.apply(x * 3)
        y.register_hook(lambda grad: grad * 5)
        return y * x

    assert_as_eager(compiled(function), function, *leaves(7))


def test_a_custom_backward_may_write_to_a_buffer():
    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, total):
            ctx.save_for_backward(total)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.saved_tensors[0].add_(grad.sum())
            return grad * 2, None

    fast, total, (x,) = compiled(lambda *inputs: Noting.apply(*inputs)), torch.zeros(()), leaves(3)
    for _ in range(2):
        fast(x, total).sum().backward()
    assert (total.item(), x.grad.tolist()) == (6, [4, 4, 4])


def test_sparse_gradients_are_refused():
    with pytest.raises(nox.UnsupportedError, match="sparse"):
        compiled(nn.Embedding(5, 3, sparse=True), fallback=True)(torch.tensor([1])).sum().backward()


def test_autocast_keeps_float32_gradients():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    with torch.autocast("cpu"):
        assert_as_eager(compiled(model, backend="c"), model, torch.randn(5, 8), rtol=0.02, atol=0.02)


def test_sizes_and_numbers_reach_the_backward_pass(graphs):
    def function(x, n, scale):
        return x.flatten()[1:].repeat(2).sin().mean() * n * scale, x.sum(0).expand(n, -1) / x.shape[0]

    fast = compiled(function, True)
    for shape, n, scale in (((4, 7), 8, 0.5), ((3, 5), 5, 1.5)):
        assert_as_eager(*(functools.partial(f, n=n, scale=scale) for f in (fast, function)), *leaves(shape))
    assert len(graphs) == 2


def test_a_size_from_data_reaches_the_backward_pass():
    def function(x):
        return x[x > 0].sin().square()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(function)
        for shift in (0, 9, -9):
            assert_as_eager(fast, function, leaves(6)[0] + shift)


def test_a_custom_operator_runs_in_torch_in_both_passes():
    @torch.library.custom_op("nox_tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_fake(torch.empty_like)
    cube.register_autograd(
        lambda ctx, grad: cube(grad) * ctx.x, setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0])
    )
    with pytest.warns(UserWarning, match="nox_tests.cube"):
        assert_as_eager(compiled(lambda x: cube(x + 1), fallback=True), lambda x: cube(x + 1), *leaves(4))
