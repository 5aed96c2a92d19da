"""Compares nox with torch on random graphs, and prints each failure in its smallest form."""

import argparse
import faulthandler
import functools
import os
import sys
import tempfile
import time


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--backend", default="c", choices=["c", "triton", "reference"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=int(time.time()), help="of the first case; the others count on")
    parser.add_argument("--per-case", type=int, default=4, help="independent graphs in one compilation")
    parser.add_argument("--shrink-seconds", type=float, default=20)
    arguments = parser.parse_args()
    is_interpreted = arguments.backend == "triton" and arguments.device == "cpu"
    if is_interpreted:
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    faulthandler.enable()

    from tests.fuzz import generator, shrinker, subject  # only now, because imports read the environment

    failure = functools.partial(subject.failure, backend=arguments.backend, device=arguments.device)
    seeds = range(arguments.seed, arguments.seed - (-arguments.graphs // arguments.per_case))
    failed, start = [], time.monotonic()
    with tempfile.TemporaryDirectory(prefix="nox-fuzz-") as os.environ["NOX_CACHE_DIR"]:
        for seed in seeds:
            print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # the last one shown is that of a crash
            case = generator.generate(seed, arguments.per_case, large=not is_interpreted)
            case, message = shrinker.shrink(case, failure, arguments.shrink_seconds)
            if message:
                failed.append(seed)
                print(f"{case}\n{message}\n", flush=True)
    graphs, seconds = len(seeds) * arguments.per_case, time.monotonic() - start
    print(f"{graphs} graphs from seed {seeds[0]} on {arguments.backend} in {seconds:.0f} s; failing seeds: {failed}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
