"""What `forward` keeps between calls is state, or is shown not to matter, or is refused."""

import collections
import types

import numpy as np
import pytest
import torch
from torch import nn

import nox
from nox.frontends.pytorch.attributes import Snapshot
from tests.frontends.pytorch.support import assert_matches, imported, model_of

CALLS = 0


def model_from(code, nested=False, buffers=(), **attributes):
    """A model whose `forward(self, x)` has these lines. Its tensors are plain attributes unless named in `buffers`."""
    scope = {}
    exec("def forward(self, x):\n " + code.replace("; ", "\n "), globals(), scope)
    model = model_of(scope["forward"], w=torch.randn(2), **{name: attributes.pop(name) for name in buffers})
    vars(model).update(attributes)
    return model_of(lambda self, x: self.inner(x) + self.h, inner=model, h=torch.ones(2)) if nested else model


def zeros():
    return torch.zeros(2)


STATEFUL = [
    ("self.h = self.h + x; return self.h", {"h": zeros()}),
    ("self.h = self.h + x; return self.h", {"h": zeros(), "nested": True}),
    ("self.h += x; return self.h * 1", {"h": zeros()}),
    ("self.h.add_(1); return self.h * x", {"h": zeros()}),
    ("self.h.data += x; return self.h * 1", {"h": zeros()}),
    ("self.h['a'][0] = self.h['a'][0] + x; return self.h['a'][0]", {"h": {"a": [zeros()]}}),
    ("self.h.value = self.h.value + x; return self.h.value", {"h": types.SimpleNamespace(value=zeros())}),
    ("self.h = x if self.h is None else self.h + x; return self.h", {"h": None}),
    ("if self.h is None: self.h = x * 2; return self.h + x", {"h": None}),
    ("if self.h is None: self.h = torch.zeros(2); self.h.data.add_(1); return self.h + x", {"h": None}),
    ("if self.h is None: self.h = torch.randn(2); return self.h + x", {"h": None}),
    ("self.n += 1; return x * self.n", {"n": 0}),
    ("self.n += 1; return x if self.n < 100 else -x", {"n": 0}),
    ("self.n[0] += 1; return x * float(self.n[0])", {"n": np.zeros(1)}),
    ("global CALLS; CALLS += 1; return x * CALLS", {}),
    ("type(self).n = getattr(self, 'n', 0) + 1; return x * self.n", {}),
    ("first, self.first = self.first, False; return x if first else -x", {"first": True}),
    ("self.line.append(x); return self.line.popleft()", {"line": collections.deque([zeros()] * 5)}),
    ("self.seen.append(x); return x * (len(self.seen) < 9)", {"seen": []}),
    ("self.h = torch.cat([self.h, x]); return self.h.sum()", {"h": zeros(), "buffers": ["h"]}),
    ("self.h.data = self.h + x; return self.h * 1", {"h": zeros(), "buffers": ["h"]}),
    ("self.h.data.add_(1); return self.h * x", {"h": zeros()}),
    ("y = x.sin(); y.data = y.sin(); return y", {}),
    ("self.h += x; return self.view * 1", {"h": (shared := zeros()), "view": shared[:1], "buffers": ["h"]}),
]
REPEATABLE = [
    ("self.last = x * 2; return self.last + 1", {}),
    ("self.n += 1; self.log.append(x.sum()); return -x", {"n": 0, "log": []}),
    ("self.top = torch.max(self.top, x); return -x", {"top": zeros()}),
    ("self.last = x; return torch.cond(x.sum() > 0, lambda x: x + self.w, torch.neg, (x,))", {}),
    ("self.kept['y'] = x * 2; self.kept['z'] = self.kept['y'] + x; return self.kept", {"kept": {}}),
    ("self.parts = []; self.parts.append(x + torch.tensor([1, 2])); return self.parts[0]", {}),
    ("if self.table is None: self.table = self.w.exp(); self.n += 1; return x * self.table", {"table": None, "n": 0}),
    ("self.last = x; self.h += x; return self.h * 1", {"h": zeros(), "buffers": ["h"]}),
    ("self.h = self.h + x; return self.h", {"h": zeros(), "buffers": ["h"], "nested": True}),
    ("y = self.a; self.a, self.b = self.b, self.a + x; return y", {"a": zeros(), "b": zeros() + 1, "buffers": "ab"}),
    ("self.register_buffer('h', self.h + x, persistent=False); return self.h", {"h": zeros(), "buffers": ["h"]}),
    ("self.h.data += x; return self.h.data * 1", {"h": zeros(), "buffers": ["h"]}),
    ("self.h.data.add_(x); return self.h * 1", {"h": zeros(), "buffers": ["h"]}),
]  # fmt: skip


def contents(snapshot):
    return [x.tolist() for x in snapshot.values.values() if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize(("code", "members"), STATEFUL)
def test_state_that_no_buffer_holds_is_refused_and_left_as_it_was(code, members):
    model = model_from(code, **members)
    data = contents(before := Snapshot(model))
    with pytest.raises(nox.UnsupportedError, match="as a buffer"):
        nox.from_torch(model, torch.ones(2))
    assert not Snapshot(model).changed_since(before)
    assert contents(before) == data


@pytest.mark.parametrize(("code", "members"), REPEATABLE)
def test_caches_logs_and_assigned_buffers_give_torchs_results(code, members):
    model = model_from(code, **members)
    attributes = dict(vars(model))
    module = imported(model, torch.ones(2))
    assert {key: id(x) for key, x in vars(model).items()} == {key: id(x) for key, x in attributes.items()}
    for _ in range(3):
        assert_matches(module, model, torch.randn(2))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_that_a_hook_recomputes_are_no_state():
    model = nn.utils.weight_norm(nn.Linear(2, 2))
    module = imported(model, shapes={"input": ("n", 2)}, domain={"n": (2, 4)})
    assert_matches(module, model, torch.randn(3, 2))
