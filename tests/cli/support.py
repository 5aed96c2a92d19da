"""Models for the tests of `noxc`."""

import onnx
import onnx.parser

NET = """net (float[batch, seq] x, float gain) => (float[batch, seq] y) {
    [scale] scaled = Mul(x, gain)
    [squash] squashed = Tanh(scaled)
    [shift] y = Add(squashed, x)
}"""
DIMS = "--dim batch=1:4 --dim seq=2,3,8"


def write_model(path, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18, "my" : 1]> {text}'), path)
