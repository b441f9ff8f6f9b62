"""Local stand-ins for the cloud, for tests, examples and benchmarks.

    with gcs_server() as server:
        place = server.place()
        recordable.save(state, place.url, storage_options=place.options)

Import this before gcsfs or s3fs: it sets the variables that keep them from contacting outside hosts.
"""

import os

from tests.servers.cloud import OFFLINE, Place, Server, gcs_server, s3_server
from tests.servers.proxy import Fault, Proxy, proxy

os.environ.update(OFFLINE)

__all__ = ["OFFLINE", "Fault", "Place", "Proxy", "Server", "gcs_server", "proxy", "s3_server"]
