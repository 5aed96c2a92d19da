"""`make gpu-packages`: what `gpu-check` needs on a machine that has torch, NumPy and onnx, and no network."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(__file__).parents[1] / ".gpu-packages"
ARCHIVE = "transformers.tar.gz"  # unpacked, it and its dependencies take over 100 MiB
SMALL = ("structlog", "graphviz", "xxhash", "msgspec", "tqdm", "pytest")
MOST_BYTES = 56 * 2**20  # so that the checkout with it stays below 64 MiB


def supply(scratch: Path) -> None:
    """Fills the machine's gaps. transformers comes with all that it needs, because it insists on their versions."""
    sys.path.append(str(FOLDER))
    if find_spec("transformers") is None and (FOLDER / ARCHIVE).exists():
        with tarfile.open(FOLDER / ARCHIVE) as archive:
            archive.extractall(scratch, filter="data")
        sys.path.insert(0, str(scratch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python_version")
    parser.add_argument("platform")
    args = parser.parse_args()

    def install(target: Path | str, *names: str) -> None:
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
        wheels = ["--only-binary", ":all:", "--python-version", args.python_version, "--platform", args.platform]
        subprocess.run([*command, *wheels, "--target", str(target), *names], check=True)

    shutil.rmtree(FOLDER, ignore_errors=True)
    install(FOLDER, *SMALL)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(FOLDER / ARCHIVE, "w:gz") as archive:
        install(folder, "transformers")
        for path in sorted(Path(folder).iterdir()):
            if not path.name.startswith("numpy"):  # the machine's own suits its torch
                archive.add(path, path.name)
    size = sum(path.stat().st_size for path in FOLDER.rglob("*") if path.is_file())
    print(f"{FOLDER} holds {size / 2**20:.1f} MiB")
    if size > MOST_BYTES:
        sys.exit(f"That is more than {MOST_BYTES // 2**20} MiB; leave packages out in {__file__}")


if __name__ == "__main__":
    main()
