"""Keras and tf.data. A process has one back end and TensorFlow is heavy, so the checks run in children."""

import json
from importlib.metadata import version
from importlib.util import find_spec

import pytest

from tests.integrations.absence import errors_without
from tests.processes import ROOT, run_code

# Keras imports TensorFlow on any back end, if it can.
WITHOUT_TENSORFLOW = """
    import sys
    sys.modules["tensorflow"] = None
"""
CHECK = """
    import pytest
    raise SystemExit(pytest.main())
"""
LOAD = """
    import json, os, recordable
    def load(name):
        options = json.loads(os.environ["PLACE_OPTIONS"])
        return recordable.load(f"{os.environ['PLACE']}/{name}", storage_options=options)

    state, root, expected = load("state"), load("root"), load("expected")
    from tests.integrations.keras_parts import future
    models, history = state["models"] | {"inner": state["module"].inner}, state["history"]
    assert {name: future(model) for name, model in models.items()} == expected["futures"]
    assert future(root) == expected["futures"]["functional"]
    assert [history.history, history.epoch, history.params] == expected["history"]

    if os.environ["KERAS_BACKEND"] == "tensorflow":
        state, root = load("datasets"), load("dataset")
        from tests.integrations.tensorflow_parts import datasets, elements
        for name, dataset in [*state["datasets"].items(), ("nested", root), ("nested", state["module"].dataset)]:
            assert elements(dataset) == elements(datasets()[name]), name
"""


@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
def test_models_and_datasets_pass_their_checks_and_load_in_a_new_process(backend, gcs_place, tmp_path):
    if not (find_spec("keras") and find_spec(backend)):
        pytest.skip(f"keras or {backend} is not installed")
    variables = {
        "KERAS_BACKEND": backend,
        "KERAS_HOME": str(tmp_path),
        "PLACE": gcs_place.url,
        "PLACE_OPTIONS": json.dumps(gcs_place.options),
    }
    names = ["keras", "tensorflow"] if backend == "tensorflow" else ["keras"]
    checks = [f"tests/integrations/{name}_checks.py" for name in names]
    start = WITHOUT_TENSORFLOW if backend == "torch" else ""
    run_code(
        start + CHECK, "-q", "--tb=short", f"--basetemp={tmp_path}/checks", *checks, cwd=ROOT, **variables
    )
    run_code(start + LOAD, **variables)

    errors = errors_without(["keras", "tensorflow"], gcs_place, "root", *["dataset"] * (len(names) - 1))
    for name, error in zip(names, errors, strict=True):
        assert name in error and version(name) in error
