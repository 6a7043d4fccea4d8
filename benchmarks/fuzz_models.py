"""Damages exported models at random. Each must load, or give a one-line `InputError`, quickly.

    python benchmarks/fuzz_models.py [--data DIR] [--seconds 600] [--seed 0]

One that loads is compared with onnxruntime at two points.
Files that fail or differ are kept in out/fuzz_models/.
"""

import argparse
import random
import sys
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from tables import OUT, SHARED

from onnx_verify.crosscheck import check_centre
from onnx_verify.crosscheck.agreement import Agreement
from onnx_verify.errors import InputError, SoundnessAlarm
from onnx_verify.graph import load_model, specialise, supported_operators
from onnx_verify.options import Options

INTEGERS = [0, 1, -1, 2, -2, 3, 7, 100, 10**6, 2**31, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 1.0, -1.0, 0.5, 1e-30, 1e30, -1e9, np.inf, -np.inf, np.nan]
OPERATORS = supported_operators()
OPTIONS = Options(threads=1)
SLOW = 5.0  # seconds of CPU


def change_operator(proto, rng):
    node = rng.choice(proto.graph.node)
    node.domain, _, node.op_type = rng.choice(OPERATORS).rpartition(".")


def rewire(proto, rng):
    names = [name for node in proto.graph.node for name in node.input]
    node = rng.choice([node for node in proto.graph.node if node.input])
    node.input[rng.randrange(len(node.input))] = rng.choice([*names, ""])


def change_ports(proto, rng):
    node = rng.choice(proto.graph.node)
    ports = rng.choice([node.input, node.output])
    ports[:] = rng.choice([ports[:-1], ports[::-1], [*ports, "extra"], [*ports, *ports]])


def change_attribute(proto, rng):
    node = rng.choice([node for node in proto.graph.node if node.attribute] or proto.graph.node)
    if not node.attribute or rng.random() < 0.2:
        others = list(rng.choice(proto.graph.node).attribute)
        node.ClearField("attribute")
        node.attribute.extend(others)
        return
    entry = rng.choice(node.attribute)
    entry.i, entry.f = rng.choice(INTEGERS), rng.choice(FLOATS)
    if entry.ints:
        entry.ints[rng.randrange(len(entry.ints))] = rng.choice(INTEGERS)


def change_tensor(proto, rng):
    inner = [entry.t for node in proto.graph.node for entry in node.attribute if entry.t.data_type]
    tensor = rng.choice([*proto.graph.initializer, *inner, onnx.TensorProto()])
    if rng.random() < 0.1:
        tensor.data_type = rng.randrange(30)
    elif rng.random() < 0.1:
        tensor.dims[:] = rng.sample(INTEGERS, rng.randrange(3))
    else:
        with suppress(Exception), np.errstate(all="ignore"):  # it may be damaged already
            array = numpy_helper.to_array(tensor).copy()
            values = FLOATS if array.dtype.kind == "f" else INTEGERS
            array.flat[rng.randrange(array.size)] = rng.choice(values)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def change_header(proto, rng):
    rng.choice(proto.opset_import).version = rng.randrange(32)
    for dim in rng.choice(proto.graph.input).type.tensor_type.shape.dim:
        if rng.random() < 0.2:
            dim.dim_value = rng.choice(INTEGERS)


def change_output(proto, rng):
    names = [name for node in proto.graph.node for name in node.output]
    proto.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=rng.choice([*names, ""])))


CHANGES = [
    change_operator,
    rewire,
    change_ports,
    change_attribute,
    change_tensor,
    change_header,
    change_output,
]


def damaged(content, rng):
    if rng.random() < 0.8:
        proto = onnx.load_model_from_string(content)
        for change in rng.choices(CHANGES, k=rng.choice([1, 1, 2, 3])):
            with suppress(IndexError):
                change(proto, rng)
        return proto.SerializeToString()
    data = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        place = rng.randrange(len(data))
        data[place : place + rng.choice([1, 1, 1, 9])] = rng.randbytes(1)
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def outcome(path, feed, scores):
    try:
        model = load_model(path)
        network = specialise(model, feed, scores=scores)
        check_centre(model, network, OPTIONS)
        nearby = network.centre + np.random.default_rng(0).normal(0, 0.1, network.centre.shape)
        agreement = Agreement(model, network, OPTIONS, inner=False)
        agreement.add(nearby.astype(network.dtype).astype(np.float64)[None])
        agreement.require()
    except InputError as error:
        assert len(str(error).splitlines()) == 1, "the message is not one line"
        return "refused"
    return "loaded"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=SHARED / "exports")
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    args, counts, folder = parser.parse_args(), Counter(), OUT / "fuzz_models"
    warnings.simplefilter("error")
    folder.mkdir(parents=True, exist_ok=True)
    rng, sources = random.Random(args.seed), sorted(args.data.glob("*.onnx"))
    path = folder / f"current_{args.seed}.onnx"
    while (start := time.process_time()) < args.seconds:
        source = rng.choice(sources)
        path.write_bytes(damaged(source.read_bytes(), rng))
        feed = dict(np.load(source.with_suffix(".npz"))) if rng.random() < 0.8 else None
        try:
            result = outcome(path, feed, scores=rng.random() < 0.7)
            assert time.process_time() - start < SLOW, "it took too long"
        except Exception as error:
            result = "differed" if isinstance(error, SoundnessAlarm) else "failed"
            kept = path.rename(folder / f"{args.seed}_{counts.total()}_{source.name}")
            print(kept.name, traceback.format_exc(limit=-2), flush=True)
        counts[result] += 1
    path.unlink(missing_ok=True)
    print(f"{counts.total()} files in {args.seconds:g} s: {dict(counts)}")
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
