"""Exports Silero VAD for vad.c. The model is the file silero_vad/data/silero_vad.onnx of the package silero-vad.

pip install --no-deps --target out/package silero-vad==6.2.3
python export.py out/package/silero_vad/data/silero_vad.onnx out
make -C out
cc -O2 -Iout vad.c out/libsilero.a -lm -o out/vad
out/vad out/weights.bin speech.wav
"""

import argparse

import nox

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="silero_vad.onnx")
parser.add_argument("folder", help="for the export")
args = parser.parse_args()

# A call takes 512 new samples behind the last 64 of the call before. A constant rate drops the network for 8 kHz.
graph = nox.load_onnx(
    args.model, shapes={"input": (1, 576), "state": (2, 1, 128)}, constants={"sr": 16000}, state={"state": "stateN"}
)
module = nox.compile(graph)
print(f"exported to {module.export_c(args.folder, name='silero')}")
