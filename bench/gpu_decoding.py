"""Measures one runtime's cached decoding of a Llama. It is a worker of `gpu-check`, and may be cut short."""

import copy
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from bench import gpu_jobs
from bench.gpu_jobs import Figures

SCHEMES = {"llama": None, "llama_int4": "int4"}
TOP_K, TOP_P, TEMPERATURE = 50, 0.9, 0.8
TOLERANCE = 1e-2  # of the logits, in relative L2 norm, from transformers in float32
GROUP = 32  # weights of 4 bits that share a 16-bit scale and a zero point
COPIES = 20  # in one round, so that the wait at its end does not count
NO_TRANSFORMERS = "transformers is not installed, so no decoding was measured; `make gpu-packages` brings it"


@dataclass(frozen=True)
class Sizes:
    config: dict[str, int]
    contexts: tuple[int, ...]  # the cache's mean length while it is timed
    tokens: int  # in one round
    rounds: int
    copied_bytes: int

    def prompt_length(self, context: int) -> int:
        return context - self.tokens // 2

    def capacity(self, context: int) -> int:
        """A multiple of 16, so that torch's attention need not pad its mask."""
        return -(-(self.prompt_length(context) + self.tokens + 1) // 16) * 16


def _config(layers: int, width: int, hidden: int, heads: int, groups: int, vocabulary: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": vocabulary,
    }


FULL = Sizes(_config(16, 2048, 8192, 32, 8, 128256), (128, 4096), 64, 7, 2**30)  # Llama-3.2-1B
TINY = Sizes(_config(1, 32, 64, 2, 1, 256), (8, 20), 8, 1, 2**20)  # only exercises the harness


@dataclass(frozen=True)
class Decoder:
    """Both functions take a prompt and a count of new tokens."""

    sample: Callable[[torch.Tensor, int], Any]
    last_step: Callable[[torch.Tensor, int], tuple[torch.Tensor, torch.Tensor]]  # its input so far, and its logits


@torch.no_grad()
def main(runtime: str, device: str, *names: str) -> None:
    jobs = {
        f"{name} at {context}": functools.partial(measure, runtime, scheme, context, device)
        for name, scheme in SCHEMES.items()
        for context in sizes_on(device).contexts
        if name in (names or [name])
    }
    gpu_jobs.serve(jobs)


def sizes_on(device: str) -> Sizes:
    return TINY if device == "cpu" else FULL


def measure(runtime: str, scheme: str | None, context: int, device: str) -> Iterator[Figures]:
    """The logits are checked before anything is timed. A peer has float16 weights under either scheme."""
    if find_spec("transformers") is None:
        raise ModuleNotFoundError(NO_TRANSFORMERS)
    sizes, model = sizes_on(device), llama(device)
    prompt = torch.randint(model.config.vocab_size, (1, sizes.prompt_length(context)), generator=torch.manual_seed(0))
    start = time.perf_counter()
    decoder = _nox(scheme, device) if runtime == "nox" else _transformers(runtime, context, device)
    sequence, found = decoder.last_step(prompt, 4)
    ready_s = time.perf_counter() - start
    expected = copy.deepcopy(model).float()(sequence.to(device), logits_to_keep=1, use_cache=False).logits[:, -1]
    error = float((found.to(expected) - expected).norm() / expected.norm())
    if not error < TOLERANCE:
        raise ValueError(f"the logits are off by {error:.1e} after {sequence.shape[1]} tokens")
    yield {"error": error, "ready_s": ready_s}

    # The difference leaves out the prompt, and whatever else a call costs once.
    short, long = (
        _seconds(functools.partial(decoder.sample, prompt, count), sizes.rounds, device)
        for count in (1, sizes.tokens + 1)
    )
    rate, needed = sizes.tokens / (long - short), token_bytes(model, scheme if runtime == "nox" else None, context)
    source, target = torch.zeros(2, sizes.copied_bytes, dtype=torch.uint8, device=device)
    copying = _seconds(lambda: [target.copy_(source) for _ in range(COPIES)], sizes.rounds, device)
    bandwidth = 2 * COPIES * source.nbytes / copying
    yield {
        "tokens_per_s": rate,
        "token_bytes": needed,
        "copy_gigabytes_per_s": bandwidth / 1e9,
        "share_of_bandwidth": rate * needed / bandwidth,
    }


@functools.cache
def llama(device: str) -> Any:
    """Its weights lose nothing by quantisation, so the 4-bit model is checked as strictly as the other.

    Each group of a layer's matrix spans 16 levels, and each row of the table, which stays in 8 bits, reaches 127.
    """
    from transformers import AutoModelForCausalLM, LlamaConfig

    rotary = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
    config = LlamaConfig(
        **sizes_on(device).config,
        max_position_embeddings=131072,
        rope_parameters=rotary | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight is model.lm_head.weight:
            weight.random_(-127, 128)[:, 0] = 127
            weight *= 2**-12
        elif weight.ndim == 2:
            weight.random_(-8, 8)
            weight[:, ::GROUP], weight[:, 1::GROUP] = -8, 7
            weight *= (torch.randint_like(weight[:, :1], 2) * 2 - 1) * 2**-8  # so that their mean is 0
    return model


def token_bytes(model: Any, scheme: str | None, context: int) -> int:
    """What one token must read: each weight once, the table as the output head, and a 16-bit cache."""
    config, table = model.config, model.lm_head.weight
    cache = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * context * 2

    def stored(weight: torch.Tensor) -> int:
        if scheme is None or weight.ndim < 2:
            return weight.numel() * 2
        return weight.numel() if weight is table else weight.numel() // 2 + weight.numel() // GROUP * 3

    return cache + sum(map(stored, model.parameters()))


@functools.cache
def _nox(scheme: str | None, device: str) -> Decoder:
    """One generator serves both contexts."""
    import nox.generation

    sizes, model = sizes_on(device), copy.deepcopy(llama(device)).cpu()
    options = {"quantize": scheme, "activations": "float", "dtype": "float16", "device": device}
    generator = nox.generation.compile(model, context=sizes.capacity(max(sizes.contexts)), **options)
    generator.warm_up()

    def generate(prompt: torch.Tensor, count: int, **more: bool) -> Any:
        settings = {"do_sample": True, "top_k": TOP_K, "top_p": TOP_P, "temperature": TEMPERATURE}
        return generator.generate(prompt, torch.ones_like(prompt), max_new_tokens=count, **settings, **more)

    def last_step(prompt: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The loop that is timed fills the cache, and a second call goes on from there."""
        sequence = generate(prompt, count - 1)
        return sequence, generate(sequence, 1, output_logits=True, return_dict_in_generate=True).logits[0]

    return Decoder(generate, last_step)


@functools.cache
def _transformers(runtime: str, context: int, device: str) -> Decoder:
    """A step with its sampler is one CUDA graph, the cache is no longer than needed, and the host never waits.

    Coordinate descent makes Inductor turn matmuls of one row into tuned reductions. Under "compile_math" it gets
    attention as such matmuls too, which spares the copy that repeats the cache for each head of a group.
    """
    from transformers import StaticCache

    from nox.generation.stand_in import cache_parameter

    model = copy.deepcopy(llama(device))
    cache = StaticCache(config=model.config, max_cache_len=sizes_on(device).capacity(context))
    options = {cache_parameter(model): cache, "logits_to_keep": 1}
    model.set_attn_implementation("eager" if runtime == "compile_math" else "sdpa")

    def step(tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits = model(tokens, position_ids=positions, **options).logits[:, -1]
        best, candidates = logits.float().topk(TOP_K)
        shares = (best / TEMPERATURE).softmax(-1)
        shares = shares.where(shares.cumsum(-1) - shares < TOP_P, 0)
        chosen = (shares / torch.empty_like(shares).exponential_()).argmax(-1, keepdim=True)
        return candidates.gather(-1, chosen), positions[:, -1:] + 1, logits

    on_gpu = {"options": {"triton.cudagraphs": True, "coordinate_descent_tuning": True}}
    compiled = torch.compile(step, fullgraph=True, dynamic=False, **{"backend": "eager"} if device == "cpu" else on_gpu)

    def last_step(prompt: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        cache.reset()
        parts = [prompt.to(device)]
        token, position, logits = step(parts[0], torch.arange(prompt.shape[1], device=device)[None])
        for _ in range(count - 1):
            # The next replay overwrites its results, and other strides would make torch compile again.
            token, position = (x.clone(memory_format=torch.contiguous_format) for x in (token, position))
            parts.append(token)
            torch.compiler.cudagraph_mark_step_begin()
            token, position, logits = compiled(token, position)
        return torch.cat(parts, 1), logits.clone()

    return Decoder(last_step, last_step)


def _seconds(work: Callable[[], Any], rounds: int, device: str) -> float:
    """The median, after two rounds that are not counted."""
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    times = []
    for _ in range(2 + rounds):
        wait()
        start = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


if __name__ == "__main__":
    main(*sys.argv[1:])
