"""SIGKILL in the middle of an epoch, and a resume from the S3 emulator on an empty disk."""

import json
import signal

import pytest

from tests.processes import run

pytest.importorskip("trl")
pytest.importorskip("peft")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, s3_server):
    folder, place = tmp_path_factory.mktemp("killed"), s3_server.place()
    result = run("-m", "tests.integrations.trainer.killed", folder, place.url, json.dumps(place.options))
    return json.loads((folder / "outcomes.json").read_text()), result.stderr


@pytest.mark.parametrize(("kind", "ranks"), [("alone", 1), ("LoRA", 1), ("SFTTrainer", 1), ("two ranks", 2)])
def test_the_job_ends_with_the_weights_of_an_unbroken_stock_trainer(outcomes, kind, ranks):
    stages, errors = outcomes[0][kind], outcomes[1]
    assert stages["stock"]["status"] == stages["resumed"]["status"] == [0] * ranks, errors
    assert -signal.SIGKILL in stages["killed"]["status"] and stages["killed"]["results"] == []
    weights = stages["stock"]["results"][0]["weights"]
    assert stages["resumed"]["results"] == [{"from": 8, "weights": weights, "ranks": ranks}] * ranks
    assert "Resumed from" not in errors and "Saved without" not in errors
