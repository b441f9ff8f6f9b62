"""A reader of arrays that follows docs/format.md, and shares nothing with the library."""

import json
import math
import posixpath
import re

import numpy as np
from xxhash import xxh3_64_hexdigest

BLOCK = 1 << 20
BITS_OF = {"bfloat16": "<u2", "float8_e4m3fn": "u1", "float8_e5m2": "u1"}


def parse_manifest(data):
    assert data[:32] == b'{"checksum": "%s",' % xxh3_64_hexdigest(data[32:]).encode()
    manifest = json.loads(data)
    assert manifest["format"] == 1
    return manifest


def open_folder(folder):
    matches = (re.fullmatch(r"manifest-(\d+)-([0-9a-f]+)\.json", path.name) for path in folder.iterdir())
    highest = max(filter(None, matches), key=lambda match: (int(match[1]), match[2]))
    manifest = parse_manifest((folder / highest[0]).read_bytes())
    staging = folder / f"save-{highest[1]}-{highest[2]}"
    places = {
        path: staging / path if (staging / path).exists() else folder / path for path in manifest["files"]
    }
    return Checkpoint(manifest, {path: place.read_bytes() for path, place in places.items()})


def open_stream(stream):
    assert stream.read(16) == b"\x89recordable\r\n\x1a\n\0"
    body, text = (stream.read(int.from_bytes(stream.read(8), "little")) for _ in range(2))
    manifest, files = parse_manifest(text), {}
    for path, info in manifest["files"].items():
        files[path], body = body[: info["size"]], body[info["size"] :]
    return Checkpoint(manifest, files)


class Checkpoint:
    def __init__(self, manifest, files):
        self.manifest, self.files = manifest, files
        for path, data in files.items():
            sums = "".join(xxh3_64_hexdigest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK))
            assert (len(data), sums) == (manifest["files"][path]["size"], manifest["files"][path]["xxh3"]), (
                path
            )

    def read(self, path=None, id=None):
        """A node of a record as lists, dicts and arrays. Other tagged nodes stay dicts of their fields."""
        path, shared = path or self.manifest["root"], {}

        def beside(name):
            return posixpath.normpath(posixpath.join(posixpath.dirname(path), name))

        def parse(file):
            return json.loads(self.files[file], object_hook=lambda each: note(each, each.pop("$id", None)))

        def note(node, number):
            shared[number] = node
            return node

        def value(node):
            if not isinstance(node, dict):
                return list(map(value, node)) if isinstance(node, list) else node
            if node.get("$") in ("record", "ref"):
                return self.read(beside(node["record"]) if "record" in node else path, node.get("id"))
            if node.get("$") == "packed":
                return value(unpacked(node, lambda name: self.files[beside(name)]))
            if "$" in node and ("at" in node or "chunks" in node):
                return array(node, [self.files[beside(name)] for name in record["tensor_files"]])
            return {name: value(each) for name, each in node.items()}

        record = parse(path)
        assert record["recordable"] == 1
        assert all(version == (2 if tag == "packed" else 1) for tag, version in record["codecs"].items())
        for field, file in record.get("fields", {}).items():
            record["value"][field] = parse(beside(file))
        return value(record["value"] if id is None else shared[id])


def unpacked(node, read):
    if "pairs" in node:
        return {key if isinstance(key, str) else unpacked(key, read): each for key, each in node["pairs"]}
    data = read(node["file"])[node["bytes"][0] :][: node["bytes"][1]]
    if node["as"] == "utf-8":
        return data.decode()
    others = dict(node.get("others", ()))
    return [others.get(index, each) for index, each in enumerate(np.frombuffer(data, node["as"]).tolist())]


def array(node, files):
    dtype, shape = np.dtype(BITS_OF.get(name := node.get("dtype", "u1"), name)), node["shape"]
    if "at" in node:
        strides = node.get("strides") if "span" in node else None
        return np.ndarray(shape, dtype, files[node["at"][0]], node["at"][1], strides)
    whole = np.zeros(shape, dtype)
    for file, offset, starts, sizes in node["chunks"]:
        box = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
        whole[box] = np.frombuffer(files[file], dtype, math.prod(sizes), offset).reshape(sizes)
    return whole
