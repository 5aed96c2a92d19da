"""Shows that import and planning take time in proportion to the node count: `python -m bench.scaling`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence

import numpy as np
import onnx

import nox

WIDTH = 32
DOMAIN = {"batch": (1, 8), "seq": (1, 128)}

# A transformer layer in miniature, with shape arithmetic as exporters write it. `#` is the number of the layer.
_LAYER = """
    shape# = Shape<end=2>(x#)  split# = Concat<axis=0>(shape#, heads)  merged# = Shape(x#)
    p# = MatMul(x#, w#)  r# = Reshape(p#, split#)  q# = Transpose<perm=[0, 2, 1, 3]>(r#)
    k# = Transpose<perm=[0, 2, 3, 1]>(r#)  s# = MatMul(q#, k#)  a# = Softmax(s#)  o# = MatMul(a#, q#)
    t# = Transpose<perm=[0, 2, 1, 3]>(o#)  m# = Reshape(t#, merged#)  sum# = Add(x#, m#)
    mean# = ReduceMean(sum#, last)  d# = Sub(sum#, mean#)  sq# = Mul(d#, d#)  var# = ReduceMean(sq#, last)
    sd# = Sqrt(var#)  n# = Div(d#, sd#)  x@ = Tanh(n#)
"""
_LAYER_NODES = 20


def layered_model(nodes: int) -> bytes:
    layers = max(1, nodes // _LAYER_NODES)
    body = "".join(_LAYER.replace("#", f"_{i}").replace("@", f"_{i + 1}") for i in range(layers))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        layers (float[batch, seq, {WIDTH}] x_0) => (float[] x_{layers})
        <int64[2] heads = {{4, -1}}, int64[1] last = {{-1}}> {{ {body} }}""")
    weights = np.random.default_rng(0).standard_normal((layers, WIDTH, WIDTH), dtype=np.float32)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w_{i}") for i, w in enumerate(weights))
    return model.SerializeToString()


def measure(nodes: int, backend: str) -> tuple[float, float]:
    """The seconds of processor time for the import and for the plan."""
    data = layered_model(nodes)
    start = time.process_time()
    graph = nox.load_onnx(data, domain=DOMAIN)
    imported = time.process_time()
    nox.plan(graph, backend=backend)
    return imported - start, time.process_time() - imported


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 10000], help="the sizes of the models")
    parser.add_argument("--backend", choices=("c", "triton"), default="c")
    args = parser.parse_args(argv)
    measure(_LAYER_NODES, args.backend)  # loads the compiler
    print(f"{'nodes':>7} {'import s':>9} {'plan s':>9} {'import us/node':>15} {'plan us/node':>13}")
    for nodes in args.nodes:
        importing, planning = measure(nodes, args.backend)
        print(
            f"{nodes:7} {importing:9.2f} {planning:9.2f} {importing / nodes * 1e6:15.0f} {planning / nodes * 1e6:13.0f}"
        )


if __name__ == "__main__":
    main()
