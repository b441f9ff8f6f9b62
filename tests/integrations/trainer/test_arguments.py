"""`TrainingArguments` as an entry."""

import dataclasses
from pathlib import Path

import pytest

import recordable
from tests.integrations.trainer.parts import settings, transformers

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")


@dataclasses.dataclass
class Arguments(transformers.TrainingArguments):
    """With the fields of TRL's configs that matter here."""

    eos_token: str | None = None
    model_init_kwargs: dict | None = None


def arguments(folder, secret, **changes):
    given = {"hub_token": secret, "model_init_kwargs": {"token": secret, "revision": "main"}}
    return Arguments(**settings(folder, eos_token="</s>", **given | changes))


def test_no_token_is_stored_and_a_resume_keeps_the_live_ones(tmp_path):
    with recordable.Run(tmp_path) as run:
        run.resume(state := {"args": arguments(tmp_path, "hf_first")})
        state["args"].learning_rate = 0.5
        run.save(1, state)
    assert not [path for path in Path(tmp_path).rglob("*") if path.is_file() and b"hf_" in path.read_bytes()]

    live = arguments(tmp_path, "hf_second")
    process = live.distributed_state, live.device, live.n_gpu
    (run := recordable.Run(tmp_path)).resume({"args": live})
    assert live.learning_rate == 0.5 and run.report.different == run.report.overwritten == []
    assert live.hub_token == live.model_init_kwargs["token"] == "hf_second"
    assert (live.distributed_state, live.device, live.n_gpu) == process


def test_loaded_arguments_find_their_devices_anew(tmp_path):
    recordable.save(arguments(tmp_path, "hf_first"), tmp_path / "exp")
    loaded = recordable.load(tmp_path / "exp", trusted=["transformers"])
    assert (loaded.hub_token, loaded.eos_token) == (None, "</s>")
    assert loaded.model_init_kwargs == {"token": None, "revision": "main"}
    assert (loaded.device.type, loaded.world_size, loaded.train_batch_size) == ("cpu", 1, 4)


def test_arguments_that_the_first_release_stored_whole_still_restore():
    if transformers.__version__ < "5":
        pytest.skip("they have the fields of transformers 5")
    live = transformers.TrainingArguments("out", use_cpu=True)
    report = recordable.restore({"args": live}, Path(__file__).parent.with_name("released") / "arguments")
    assert live.seed == 7 and report.different == []
