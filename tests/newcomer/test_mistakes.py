"""Each common mistake gets one message, whose remedy works, under a traceback that ends at the user's line."""

import ast
import gzip
import io
import pickle
import re
import shlex
import traceback
from pathlib import Path

import pytest
import torch
from safetensors.torch import save as safetensors_bytes
from torch import nn
from typer.testing import CliRunner

import recordable
from recordable import CorruptError, MismatchError, NotFoundError, Run, StorageError
from recordable.cli import build_app
from recordable.codecs.torch import tensors
from tests.processes import run

pytestmark = [pytest.mark.usefixtures("in_an_empty_folder"), pytest.mark.filterwarnings("error::UserWarning")]


def net(classes=2):
    return nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, classes))


def job():
    model = net()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "history": {}, "step": 1}


def files_in_traceback(error):
    return {frame.filename for frame in traceback.extract_tb(error.__traceback__)}


def refused(kind, call, *arguments, **keywords):
    """Return the message, which is all that is printed besides the caller's line."""
    with pytest.raises(kind) as caught:
        call(*arguments, **keywords)
    assert files_in_traceback(caught.value) == {__file__}
    assert "".join(traceback.format_exception(caught.value)).count("Traceback") == 1
    assert caught.value.__cause__ is None
    return str(caught.value)


def advised_entries(message):
    return [ast.literal_eval(each) for each in re.findall(r"at=('.*?'|\(.*?\))", message)]


def follow_the_command(message):
    (command,) = re.findall(r"`recordable (convert .*?)`", message)
    assert CliRunner().invoke(build_app(), shlex.split(command)).exit_code == 0
    return "NEW_FOLDER"


@pytest.mark.filterwarnings("ignore:These are not as they were saved")
@pytest.mark.parametrize("entry", ["model", "optimizer", "scheduler"])
def test_a_forgotten_at_names_the_entry_that_fits(entry):
    recordable.save(job(), "exp")
    message = refused(MismatchError, recordable.restore, target := job()[entry], "exp")
    assert advised_entries(message) == [entry] and "strict" not in message
    assert message.count("\n") <= 5
    assert not recordable.restore(target, "exp", at=entry).missing


@pytest.mark.parametrize(
    ("saved", "keywords", "entries"),
    [
        ({"state_dict": net().state_dict(), "epoch": 1}, {}, ["state_dict"]),
        ({"model": net(), "ema": net(), "critic": nn.Linear(2, 3)}, {}, ["model", "ema"]),
        ({"agent": {"actor": net(), "critic": nn.Linear(2, 3)}}, {}, ["agent/actor"]),
        ({"agent": {"actor": net(), "critic": nn.Linear(2, 3)}}, {"at": "agent"}, ["agent/actor"]),
        ({"model": nn.ModuleDict({"encoder": net(), "head": nn.ReLU()})}, {}, ["model/encoder"]),
        ({"model": net(classes=10), "step": 1}, {}, ["model"]),
        ([net(), {"lr": 0.1}], {}, [(0,)]),
        ({"val/best": net()}, {}, [("val/best",)]),
        (
            {"history": [{"loss": each} for each in range(40)], "trainer": {"model": net()}},
            {},
            ["trainer/model"],
        ),
        ({"layer": nn.Sequential(nn.Linear(7, 7), nn.ReLU(), nn.Linear(7, 2))}, {}, []),
        ({"model": nn.LSTM(2, 2), "step": 1}, {}, []),
    ],
)
def test_the_entry_is_found_wherever_it_is(saved, keywords, entries):
    recordable.save(saved, "exp")
    message = refused(MismatchError, recordable.restore, net(), "exp", **keywords)
    assert advised_entries(message) == entries


def test_no_entry_is_advised_under_a_name_that_rename_gave_it():
    recordable.save({"model": net()}, "exp")
    assert not advised_entries(
        refused(MismatchError, recordable.restore, net(), "exp", rename={"model": "m"})
    )


def test_the_search_changes_nothing():
    recordable.save(job(), "exp")
    before = (target := net())[0].weight.clone()
    refused(MismatchError, recordable.restore, target, "exp")
    assert torch.equal(target[0].weight, before)


class Index(recordable.Recordable):
    loads = 0

    def save(self, output_dir):
        return True

    @classmethod
    def load(cls, restore_dir):
        cls.loads += 1
        return cls()


def test_the_search_loads_no_unrelated_object():
    recordable.save({"index": Index(), "model": net()}, "exp")
    assert advised_entries(refused(MismatchError, recordable.restore, net(), "exp")) == ["model"]
    assert Index.loads == 0


def test_a_partial_fit_is_called_one_and_hides_no_difference():
    recordable.save({"model": net(classes=10), "step": 1}, "exp")
    message = refused(MismatchError, recordable.restore, net(), "exp")
    assert "partly fits" in message and "2/bias: missing" in message and "step: stored" in message


def test_resume_with_a_part_of_the_state_says_so():
    Run("run").save(1, job())
    message = refused(MismatchError, Run("run").resume, net())
    assert "the whole state" in message and advised_entries(message) == ["model"]


@pytest.mark.parametrize(
    "target", [job(), nn.DataParallel(nn.ModuleDict({"model": net(), "head": nn.Linear(5, 5)}))]
)
def test_a_target_that_holds_what_was_saved_is_told_which_part(target):
    recordable.save(net(), "exp")
    assert "the target's entry 'model', so" in refused(MismatchError, recordable.restore, target, "exp")


@pytest.mark.parametrize(
    ("target", "advised", "not_advised"),
    [
        ({"model": net(classes=5)}, "`exclude`", "strict"),
        ({"net": net(), "history": {}}, "`rename`", "entry"),
        ({"model": net(), "head": nn.Linear(2, 2)}, "strict=False", "rename"),
    ],
)
def test_other_mismatches_get_the_remedy_that_helps_them(target, advised, not_advised):
    recordable.save({"model": net()}, "exp")
    message = refused(MismatchError, recordable.restore, target, "exp")
    assert advised in message and not_advised not in message


@pytest.mark.parametrize("target", [net(), {"net": net(), "step": 0}, net().requires_grad_(False)])
def test_strict_false_warns_if_it_restores_no_weight(target):
    recordable.save({"model": net(), "step": 1}, "exp")
    with pytest.warns(UserWarning, match="No parameter was restored.*model.*`at`") as caught:
        recordable.restore(target, "exp", strict=False)
    assert len(caught) == 1


def test_so_does_a_resume_although_it_fills_the_optimizer():
    Run("run").save(1, job() | {"best": torch.ones(1)})
    state = job() | {"best": torch.zeros(1)}
    state["net"] = state.pop("model")
    with pytest.warns(UserWarning) as caught:
        Run("run").resume(state, strict=False)
    assert len(caught) == 1 and "No parameter was restored" in str(caught[0].message)


def test_it_shares_the_one_warning_with_what_else_is_not_as_it_was_saved():
    recordable.save({"model": net(), "best": torch.ones(1)}, "exp")
    with pytest.warns(UserWarning, match="No parameter was restored.*not as they were saved: best") as caught:
        recordable.restore({"net": net(), "best": torch.zeros(1).double()}, "exp", strict=False)
    assert len(caught) == 1


def test_so_does_one_that_excludes_the_head():
    recordable.save({"model": net()}, "exp")
    with pytest.warns(UserWarning, match="No parameter was restored"):
        recordable.restore(net(), "exp", strict=False, exclude=["2"])


def test_strict_false_is_quiet_if_what_is_left_over_has_no_weights():
    def scaler():
        return torch.amp.GradScaler("cpu")

    recordable.save({"scaler": scaler(), "epoch": 1}, "exp")
    assert recordable.restore({"scaler": scaler(), "head": net()}, "exp", strict=False).missing == ["head"]


def test_strict_false_is_quiet_where_only_some_names_differ():
    recordable.save({"model": net(), "old": nn.Linear(2, 2), "a": 1}, "exp")
    assert recordable.restore({"model": net(), "new": nn.Linear(2, 2)}, "exp", strict=False).missing == [
        "new"
    ]
    assert recordable.restore({"model": net(), "b": 2}, "exp", strict=False, exclude=["model"]).missing == [
        "b"
    ]
    with torch.device("meta"):
        empty = {"model": net(), "new": torch.ones(2, device="cpu")}
    assert recordable.restore(empty, "exp", strict=False).missing == ["new"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: recordable.save(net(), "model.pt"),
        lambda: recordable.save(net(), "model.pt/exp"),
        lambda: recordable.DictRecordable({}).save("model.pt"),
        lambda: recordable.copy("exp", "model.pt"),
        lambda: recordable.convert("other.pt", "model.pt"),
    ],
)
def test_saving_over_a_file_names_the_file_and_leaves_it(call):
    recordable.save(net(), "exp")
    torch.save({}, "other.pt")
    Path("model.pt").write_bytes(b"mine")
    message = refused(StorageError, call)
    assert "model.pt is a file, and a checkpoint is a folder" in message and "save-0" not in message
    assert Path("model.pt").read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("call", "usage"),
    [
        (lambda: recordable.save("exp", job()), "save(obj, where)"),
        (lambda: recordable.save(Path("exp"), net()), "save(obj, where)"),
        (lambda: recordable.restore("exp", net()), "restore(target, where)"),
        (lambda: recordable.dump(io.BytesIO(), net()), "dump(obj, file)"),
        (lambda: recordable.save_recordable_mapping({}, "exp"), "(output_dir, records)"),
        (lambda: Run("run").save(job(), 1), "run.save(step, state)"),
        (lambda: Run("run").resume("best", job()), "run.resume(state, step)"),
        (lambda: recordable.save(net(), io.BytesIO()), "use `dump`"),
        (lambda: recordable.load(io.BytesIO()), "use `loads`"),
        (lambda: recordable.load("exp", map_location="cpu"), "map_location"),
    ],
)
def test_a_call_in_the_wrong_form_is_shown_the_right_one(call, usage):
    message = refused(TypeError, call)
    assert usage in message and "\n" not in message and not list(Path().iterdir())


def test_a_string_or_a_number_can_still_be_saved():
    recordable.save("text", "exp")
    Run("run").save(torch.tensor(1), 5)
    assert (recordable.load("exp"), recordable.load("run")) == ("text", 5)


def torch_bytes(**keywords):
    torch.save(net().state_dict(), buffer := io.BytesIO(), **keywords)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "advised"),
    [
        (torch_bytes(), "torch.save.*recordable convert"),
        (torch_bytes(_use_new_zipfile_serialization=False), "torch.save.*recordable convert"),
        (pickle.dumps(1), "pickle"),
        (safetensors_bytes(net().state_dict()), "safetensors.*recordable convert"),
        (gzip.compress(recordable.dumps(1)), "gzip.open"),
        (b"text", "does not start like"),
    ],
    ids=["zip", "legacy", "pickle", "safetensors", "gzip", "text"],
)
def test_loads_says_what_else_it_was_given(data, advised):
    message = refused(CorruptError, recordable.loads, data)
    assert re.search(advised, message) and "Copy the checkpoint again" not in message


@pytest.mark.parametrize("where", ["old run/model.pt", "old run"])
def test_the_command_that_is_advised_for_a_torch_file_works(where):
    Path("old run").mkdir()
    torch.save((saved := net()).state_dict(), "old run/model.pt")
    recordable.restore(live := net(), follow_the_command(refused(NotFoundError, recordable.load, where)))
    assert torch.equal(live[0].weight, saved[0].weight)


def test_a_config_json_alone_makes_no_hugging_face_folder():
    Path("mine").mkdir()
    Path("mine/config.json").write_text("{}")
    torch.save({}, "mine/best.pt")
    message = refused(NotFoundError, recordable.load, "mine")
    assert "Hugging Face" not in message and "best.pt NEW_FOLDER" in message


def test_a_folder_above_the_checkpoints_lists_them():
    recordable.save(1, "all/first")
    assert "It has first." in refused(NotFoundError, recordable.load, "all")


@pytest.mark.slow
@pytest.mark.parametrize("call", [recordable.load, recordable.inspect, recordable.verify])
def test_a_hugging_face_folder_is_recognized(call):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9, intermediate_size=4)
    (saved := transformers.BertModel(config)).save_pretrained("hub")
    message = refused(NotFoundError, call, "hub")
    assert "Hugging Face" in message and "from_pretrained" in message
    recordable.restore(live := transformers.BertModel(config), follow_the_command(message))
    assert torch.equal(live.pooler.dense.weight, saved.pooler.dense.weight)


class Failing(recordable.Recordable):
    def save(self, output_dir):
        return recordable.load(output_dir / "nothing")

    @classmethod
    def load(cls, restore_dir):
        return cls()


def test_the_users_frames_stay_in_the_traceback():
    with pytest.raises(NotFoundError) as caught:
        recordable.save({"part": Failing()}, "exp")
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][1:] == ["save"]


def test_a_bug_of_ours_keeps_its_frames(monkeypatch):
    recordable.save(net(), "exp")
    monkeypatch.setattr(tensors.TensorCodec, "allocate", lambda *arguments: {}["a bug"])
    with pytest.raises(recordable.RebuildError) as caught:
        recordable.load("exp")
    assert any("engine" in name for name in files_in_traceback(caught.value.__cause__))


@pytest.mark.parametrize(("flags", "is_short"), [([], True), (["-X", "dev"], False)])
def test_development_mode_shows_every_frame(flags, is_short):
    printed = run(*flags, "-c", "import recordable; recordable.load('nowhere')", check=False).stderr
    assert (printed.count('  File "') == 1) is is_short
