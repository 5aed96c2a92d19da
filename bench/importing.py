"""Times `nox.from_torch` on real models, each in a fresh process, and weighs a saved quantised artifact."""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import nox
from bench import cli
from bench.check import compare
from bench.cli import Result, mebibytes
from bench.networks import pretrained
from bench.timing import in_fresh_process

REPOSITORIES = {
    "bert": "google-bert/bert-base-uncased",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
}
SCHEME = "dynamic-int8"


class WithCache(torch.nn.Module):
    """A causal model whose keys and values are plain tensors, in and out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, ids: torch.Tensor, past: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        logits = self.model(ids, past_key_values=cache, use_cache=True).logits
        present = (part for layer in cache.layers for part in (layer.keys, layer.values))
        return {"logits": logits} | {f"present_{i}": part for i, part in enumerate(present)}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.parser("python -m bench.importing", __doc__, list(REPOSITORIES), with_peers=False, exports=False)
    parser.add_argument("--check", action="store_true", help="also compare bert and smollm2 with eager at two shapes")
    options = parser.parse_args(arguments)
    results, rows = [], []
    for name in options.models:
        print(f"{name} ...", file=sys.stderr, flush=True)
        results.append(result := {"model": name, "failures": {}})
        with cli.recording_failure(result, "import", options):
            result |= in_fresh_process(_measure, name, options.threads, options.check)
            rows.append(_row(result))
    cli.print_table(
        "Seconds in nox.from_torch, with the modules that it imports (error: against eager, in relative L2 norm; "
        f"saved: the artifact in {SCHEME}, beside the size that the quantisation report gives)",
        rows,
    )
    return cli.finish(options, results)


def _measure(name: str, threads: int, checks: bool) -> Result:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    is_decoder = name == "smollm2"
    model = pretrained("AutoModelForCausalLM" if is_decoder else "AutoModel", REPOSITORIES[name], dtype=torch.float32)
    arguments = _decoder_arguments(model) if is_decoder else _encoder_arguments(model)
    start, busy = time.perf_counter(), time.process_time()
    graph = nox.from_torch(**arguments, fallback=False)
    result: Result = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - busy}
    if name == "mpnet":
        result |= _sizes(graph)
    elif checks:
        with torch.no_grad():
            result["error"] = (_decoder_error if is_decoder else _encoder_error)(nox.compile(graph), model)
    return result


def _encoder_arguments(model: Any) -> dict[str, Any]:
    names = "input_ids", "attention_mask"
    shapes, dtypes = dict.fromkeys(names, ("batch", "sequence")), dict.fromkeys(names, "int64")
    return {"model": model, "shapes": shapes, "dtypes": dtypes, "domain": {"batch": (1, 32), "sequence": (1, 512)}}


def _decoder_arguments(model: Any) -> dict[str, Any]:
    heads, depth = model.config.num_key_value_heads, model.config.head_dim
    state = {f"past_{i}": f"present_{i}" for i in range(2 * model.config.num_hidden_layers)}
    return {
        "model": WithCache(model),
        "example_args": (torch.zeros(2, 5, dtype=torch.int64), [torch.zeros(2, heads, 7, depth) for _ in state]),
        "shapes": {"ids": ("batch", "sequence")} | dict.fromkeys(state, ("batch", heads, "past", depth)),
        "domain": {"batch": (1, 4), "sequence": (1, 512), "past": (0, 1024)},
        "state": state,
    }


def _encoder_error(module: nox.Module, model: Any) -> float:
    errors = []
    for batch, length in ((1, 1), (3, 37)):
        ids = torch.randint(model.config.vocab_size, (batch, length))
        mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
        expected = [x.numpy() for x in model(ids, mask).values()]
        errors.append(compare(module(input_ids=ids, attention_mask=mask).values(), expected, f"{batch} by {length}"))
    return max(errors)


def _decoder_error(module: nox.Module, model: Any) -> float:
    """A prompt, and then one token, which needs the state. Eager takes them together, with no cache."""
    ids = torch.randint(model.config.vocab_size, (2, 20))
    expected = model(ids, use_cache=False).logits
    parts = {"the prompt": slice(0, -1), "the next token": slice(-1, None)}
    return max(compare([module(ids[:, x])["logits"]], [expected[:, x].numpy()], name) for name, x in parts.items())


def _sizes(graph: nox.Graph) -> Result:
    quantised = nox.quantize(graph, SCHEME)
    with tempfile.TemporaryDirectory() as scratch:
        nox.compile(quantised).save(Path(scratch, "model.nox"))
        saved_bytes = sum(file.stat().st_size for file in Path(scratch).rglob("*") if file.is_file())
    return {"saved_bytes": saved_bytes, "reported_bytes": quantised.quantization.bytes_after}


def _row(result: Result) -> dict[str, str]:
    row = {"model": result["model"], "seconds": f"{result['seconds']:.1f}", "of CPU": f"{result['cpu_seconds']:.1f}"}
    if "error" in result:
        row["error"] = f"{result['error']:.1e}"
    if saved := result.get("saved_bytes"):
        row["saved MiB"] = f"{mebibytes(saved)} ({saved / result['reported_bytes'] - 1:+.1%})"
        row["reported MiB"] = mebibytes(result["reported_bytes"])
    return row


if __name__ == "__main__":
    sys.exit(main())
