import torch
from torch.utils import _pytree as pytree

import nox


def model_of(forward, **members):
    """A module in eval mode with this `forward`. Members that are plain tensors become buffers."""
    model = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        (model.register_buffer if type(member) is torch.Tensor else model.__setattr__)(name, member)
    return model.eval()


def imported(model, *args, backend="reference", **options):
    return nox.compile(nox.from_torch(model, *args, **options), backend=backend)


def assert_matches(module, model, *inputs):
    with torch.no_grad():
        expected = [torch.as_tensor(x) for x in pytree.tree_leaves(model(*inputs))]
    torch.testing.assert_close(list(module(*inputs).values()), expected, equal_nan=True)
