"""gcp-storage-emulator on a free port, which is printed: python gcs_emulator.py BUCKET

Runs until its input closes. Each function here corrects one difference from the real service.
"""

import json
import logging
import os
import sys
import threading
from functools import partial
from hashlib import sha256
from http import HTTPStatus
from http.server import HTTPServer

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import buckets, objects
from gcp_storage_emulator.storage import Storage

stock_read_data = server._read_data


class FlatStorage(Storage):
    def _object_path(self, bucket_name, file_name):
        """Any name is allowed, "folder/" too, which the stock storage takes for a directory."""
        return f"{bucket_name}/{sha256(file_name.encode()).hexdigest()}"

    def _write_config_to_file(self):
        """Nothing outlives the process, so there is no need to dump every object on every change."""

    def _bucket_soft_delete_retention_seconds(self, bucket_name):
        return 0


def read_data(handler, query):
    """Multipart bodies byte for byte. The stock parser is for mail, and mangles line ends."""
    kind = handler.headers.get("Content-Type", "")
    if not kind.startswith("multipart/related"):
        return stock_read_data(handler, query)
    boundary = b"--" + kind.split("boundary=")[1].strip('"').encode()
    _, meta, rest = server._read_raw_data(handler).split(boundary, 2)
    newline = b"\r\n" if meta.startswith(b"\r\n") else b"\n"
    return {
        "meta": json.loads(meta.split(newline * 2, 1)[1]),
        "content": rest.rpartition(newline + boundary)[0].split(newline * 2, 1)[1],
        "content-type": "application/octet-stream",
    }


def cancel(request, response, storage):
    response.status = HTTPStatus.NO_CONTENT  # the real service answers 499


def list_page(request, response, storage):
    """Listings come in pages, and may begin at any name."""
    query = {name: values[0] for name, values in request.query.items()}
    try:
        items, prefixes = storage.get_file_list(
            request.params["bucket_name"], query.get("prefix"), query.get("delimiter")
        )
    except NotFound:
        response.status = HTTPStatus.NOT_FOUND
        return
    found = {item["name"]: item for item in items} | dict.fromkeys(prefixes)
    after, first = query.get("pageToken", ""), query.get("startOffset", "")
    names = sorted(name for name in found if name > after and name >= first)
    shown = names[: min(int(query.get("maxResults", 1000)), 1000)]
    page = {
        "kind": "storage#objects",
        "items": [found[name] for name in shown if found[name]],
        "prefixes": [name for name in shown if not found[name]],
    }
    response.json(page | {"nextPageToken": shown[-1]} if len(shown) < len(names) else page)


def download(request, response, storage):
    """A range that starts past the end is refused."""
    objects.download(request, response, storage)
    if response.status == HTTPStatus.PARTIAL_CONTENT and not response._content:
        response.status = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE


def compose(request, response, storage):
    """No more than 32 objects are joined at once, and not in quadratic time."""
    bucket, name = request.params["bucket_name"], request.params["object_id"]
    sources = request.data["sourceObjects"]
    if len(sources) > 32:
        response.status = HTTPStatus.BAD_REQUEST
        return
    try:
        content = b"".join(storage.get_file(bucket, source["name"]) for source in sources)
    except NotFound:
        response.status = HTTPStatus.NOT_FOUND
        return
    kind = "application/octet-stream"
    resource = objects._make_object_resource(request.base_url, bucket, name, kind, str(len(content)))
    storage.create_file(bucket, name, content, resource)
    response.json(resource)


def main(bucket):
    logging.disable(logging.ERROR)  # every missing object is logged as one
    server._read_data = read_data
    corrected = {objects.ls: list_page, objects.download: download, objects.compose: compose}
    for _, methods in server.HANDLERS:
        methods.update({method: corrected.get(handler, handler) for method, handler in methods.items()})
        if methods.get(server.POST) is objects.insert:
            methods[server.DELETE] = cancel
    storage = FlatStorage(use_memory_fs=True)
    buckets.create_bucket(bucket, storage)
    HTTPServer.request_queue_size = 128  # the default of 5 stalls parallel clients
    # One thread, which makes each request atomic.
    httpd = HTTPServer(("127.0.0.1", 0), partial(server.RequestHandler, storage))
    threading.Thread(target=httpd.serve_forever, daemon=True).start()
    print(httpd.server_port, flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
