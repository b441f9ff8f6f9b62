"""Open checkpoints in a process where some packages cannot be imported."""

import json

from tests.processes import run_code

_CODE = """
    import json, sys
    blocked, urls, options = json.loads(sys.argv[1])
    sys.modules.update(dict.fromkeys(blocked))
    import recordable, torch

    assert recordable.loads(recordable.dumps(torch.nn.Linear(1, 2))).out_features == 2
    for url in urls:
        assert str(recordable.inspect(url, storage_options=options))
        recordable.verify(url, storage_options=options)
        try:
            recordable.load(url, storage_options=options)
        except recordable.RebuildError as error:
            print(json.dumps(str(error)))
"""


def errors_without(packages, place, *names):
    """What loading each checkpoint raises. The core, `inspect` and `verify` have to work all the same."""
    urls = [f"{place.url}/{name}" for name in names]
    return list(map(json.loads, run_code(_CODE, json.dumps([packages, urls, place.options])).splitlines()))
