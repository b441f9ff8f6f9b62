"""Checkpoints with any content and the right checksums, so that the parsers behind them are reached."""

import io
import json
from dataclasses import dataclass

import recordable
from recordable.format.manifest import BLOCK, checksum, seal

MANIFEST = "manifest-000001-abcd.json"
_SIGNATURE_BYTES = 16


@dataclass
class Forgery:
    manifest: dict
    files: dict
    signature: bytes

    @classmethod
    def of(cls, obj, **keywords):
        stream = io.BytesIO(recordable.dumps(obj, **keywords))
        signature = stream.read(_SIGNATURE_BYTES)
        body = io.BytesIO(stream.read(int.from_bytes(stream.read(8), "little")))
        manifest = json.loads(stream.read()[8:])
        del manifest["checksum"]
        files = {path: body.read(info["size"]) for path, info in manifest["files"].items()}
        return cls(manifest, files, signature)

    def with_file(self, path, data):
        """`data` is bytes, or a JSON value."""
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        sums = "".join(checksum([data[at : at + BLOCK]]) for at in range(0, len(data), BLOCK))
        listing = self.manifest["files"] | {path: {"size": len(data), "xxh3": sums}}
        return Forgery(self.manifest | {"files": listing}, self.files | {path: data}, self.signature)

    def with_manifest(self, manifest):
        return Forgery(manifest, self.files, self.signature)

    def sealed(self):
        return seal(self.manifest if isinstance(self.manifest, bytes) else json.dumps(self.manifest).encode())

    def stream(self):
        parts = b"".join(self.files.values()), self.sealed()
        return self.signature + b"".join(len(part).to_bytes(8, "little") + part for part in parts)

    def write(self, folder):
        for path, data in {**self.files, MANIFEST: self.sealed()}.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
        return folder
