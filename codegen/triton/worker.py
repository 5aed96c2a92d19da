"""Builds cubins in a process of its own, where Triton never interprets: `python -m` this module, with a folder.

Several workers share the folder. Each claims a `.job` file by renaming it, and answers with a `.result` file.
Both hold JSON. torch is not imported here, because that would take longer than most builds.
"""

from __future__ import annotations

import base64
import contextlib
import io
import json
import re
import sys
import traceback
from importlib import util
from pathlib import Path
from typing import Any

_THREAD_REGISTERS, _PROCESSOR_REGISTERS = 255, 65536


def main(folder: Path) -> None:
    for path in sorted(folder.glob("*.job")):
        try:
            claimed = path.rename(path.with_suffix(".claimed"))
        except FileNotFoundError:
            continue
        try:
            result = build_without_needless_spills(json.loads(claimed.read_text()), path.with_suffix(".py"))
        except Exception as error:
            result = {"error": "".join(traceback.format_exception(error, limit=0))}
        path.with_suffix(".result").write_text(json.dumps(result))


def build_without_needless_spills(job: dict[str, Any], path: Path) -> dict[str, Any]:
    """The assembler may spill a few registers to fit one more program on a processor, unless it is given a limit."""
    result = build(job, path)
    most = min(_THREAD_REGISTERS, _PROCESSOR_REGISTERS // result["threads"])
    if result["spill_bytes"] and result["registers"] < most:
        return build({**job, "options": {**job["options"], "maxnreg": most}}, path)
    return result


def build(job: dict[str, Any], path: Path) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    # Triton's own cache ends with the folder, so its key need not hash all of Triton, which can take seconds.
    triton.runtime.cache.triton_key = lambda: triton.__version__
    path.write_text(job["source"])  # Triton reads a kernel's source from its file
    spec = util.spec_from_file_location(f"nox_kernel_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)

    signature = {name: kind for name, kind, _ in job["parameters"]}
    known = {(i,): [["tt.divisibility", n]] for i, (_, _, n) in enumerate(job["parameters"]) if n > 1}
    source = ASTSource(getattr(module, job["name"]), signature, {}, known)
    triton.knobs.nvidia.dump_ptxas_log = True  # the only place that tells spills from other uses of the stack
    with contextlib.redirect_stdout(io.StringIO()) as log:
        kernel = triton.compile(source, target=GPUTarget("cuda", job["capability"], 32), options=job["options"])
    facts = kernel.metadata
    if facts.global_scratch_size or facts.profile_scratch_size or facts.num_ctas != 1:
        raise ValueError("the kernel asks for scratch memory or clusters, which nox's launcher does not provide")
    return {
        "ptx": kernel.asm["ptx"],
        "cubin": base64.b64encode(kernel.asm["cubin"]).decode(),
        "registers": max(map(int, re.findall(r"Used (\d+) registers", log.getvalue()))),
        "spill_bytes": sum(map(int, re.findall(r"(\d+) bytes spill stores", log.getvalue()))),
        "shared_bytes": facts.shared,
        "threads": 32 * facts.num_warps,
    }


if __name__ == "__main__":
    main(Path(sys.argv[1]))
