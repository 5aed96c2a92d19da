"""How many kernels a layer launches in decoding on Triton, and what the generator stores."""

import itertools

import pytest
import torch
import transformers

import nox.generation
from bench import cubins
from nox import symbolic as S
from nox.generation import compiling
from nox.ops.attention import Attention
from nox.runtime import program as P
from tests.codegen.triton.races import watched
from tests.generation.support import prompt

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def model_of(name, **settings):
    torch.manual_seed(0)
    sizes = {"n_embd": 64, "n_head": 2} if name == "gpt2" else SIZES | {"head_dim": 32}
    rest = {"vocab_size": 128, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0} | settings
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=2, initializer_range=0.1, **sizes, **rest)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 8 if parameter.ndim == 1 else 0
    return model


def compiled(model, monkeypatch, **options):
    """The generator, and the launches from one attention of its loop to the next."""
    graphs, real = {}, compiling.compile_together
    monkeypatch.setattr(
        compiling, "compile_together", lambda given, **rest: graphs.update(given) or real(given, **rest)
    )
    generator = nox.generation.compile(model, context=16, **options)
    steps = cubins.program_of(graphs["decoder"], options.get("dtype")).steps
    loop = next(step for step in P.walk(steps) if isinstance(step, P.Repeat))
    work = [step for step in P.walk(loop.body) if isinstance(step, P.Launch | P.Call)]
    forms = (step.kernel.template if isinstance(step, P.Launch) else None for step in work)
    places = [i for i, form in enumerate(forms) if form and isinstance(form.op, Attention)]
    ((earlier, later),) = itertools.pairwise(places)
    return generator, work[earlier:later]


def logits(generator, rows):
    settings = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    return generator.generate(prompt(4, rows), attention_mask=torch.ones(rows, 4).long(), **settings).logits[0]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch": 1}, 1e-5),
        ({"batch": 3, "dtype": "float16"}, 0.01),
        ({"batch": 3, "quantize": "int8"}, 0.05),
        ({"batch": 1, "quantize": "int4", "dtype": "bfloat16"}, 0.5),
    ],
    ids=str,
)
def test_a_llama_layer_takes_six_launches_and_keeps_its_weights_once(options, error, monkeypatch):
    model = model_of("llama")
    generator, layer = compiled(model, monkeypatch, backend="triton", **options)
    assert len(layer) == 6
    with watched() as launches:
        found, expected = logits(generator, options["batch"]), logits(model, options["batch"])
    assert (found - expected).norm() < error * expected.norm()
    assert not any(launch.raced_bytes() for launch in launches)
    module = generator.modules["decoder"]
    each = {"int8": 1.15, "int4": 0.75}.get(options.get("quantize"), 2 if "dtype" in options else 4)
    assert module.plan.weight_bytes["cpu"] < 1.08 * each * model.num_parameters()
    cache = options.get("dtype", "float16" if "quantize" in options else "float32")
    assert module.state["cache.0.keys"].dtype is getattr(torch, cache)


@pytest.mark.parametrize(("name", "most"), [("gpt2", 6), ("qwen2", 6), ("qwen3", 6), ("phi3", 6), ("gemma2", 8)])
def test_other_layers_take_as_few_launches(name, most, monkeypatch):
    model = model_of(name)
    generator, layer = compiled(model, monkeypatch, backend="triton", batch=2)
    assert len(layer) == most
    torch.testing.assert_close(logits(generator, 2), logits(model, 2), rtol=1e-4, atol=1e-4)


def test_a_sliding_window_bounds_the_keys_of_a_decoding_step(monkeypatch):
    model = model_of("mistral", sliding_window=5)
    _, (attention, *_) = compiled(model, monkeypatch, batch=2)
    assert S.bounds(attention.on_host(attention.kernel.template.operands[1].shape[-2]))[1] == 5
