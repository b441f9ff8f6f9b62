"""What this release does with the checkpoints of a later one, or of another platform."""

import array
import json
import pathlib
import re

import pytest
import torch

import recordable
from tests.checkpoint.forging import Forgery
from tests.cli.commands import cli
from tests.codecs.likeness import assert_same
from tests.format import goldens, reader
from tests.format.cases import experiment

ROOT_RECORD = "builtins.dict/record.json"
MODEL_RECORD = "builtins.dict/model/torch.nn.modules.linear.Linear/record.json"


def state():
    return {"model": torch.nn.Linear(2, 1), "weight": torch.ones(2), "pair": (1, 2), "epoch": 1}


def edited(forgery, path, edit):
    record = json.loads(forgery.files[path])
    edit(record)
    return forgery.with_file(path, record)


def newer(path, tag):
    return lambda forgery: edited(forgery, path, lambda record: record["codecs"].update({tag: 2}))


def retagged(path, key=None):
    def edit(record):
        (record["value"][key] if key else record["value"])["$"] = "torch.new"

    return lambda forgery: edited(forgery, path, edit)


LATER = {
    "format": lambda forgery: forgery.with_manifest({"format": 2, "all": "else has changed"}),
    "record": lambda forgery: forgery.with_file(MODEL_RECORD, {"recordable": 2, "all": "else has changed"}),
    "module codec": newer(MODEL_RECORD, "torch.module"),
    "weights' codec": newer(MODEL_RECORD, "torch.tensor"),
    "tensor codec": newer(ROOT_RECORD, "torch.tensor"),
    "dict codec": newer(ROOT_RECORD, "dict"),
    "tag of a tensor": retagged(ROOT_RECORD, "weight"),
    "tag of a tuple": retagged(ROOT_RECORD, "pair"),
    "tag of a module": retagged(MODEL_RECORD),
}


@pytest.fixture(params=LATER)
def later(request):
    return LATER[request.param]


def upgrade():
    return pytest.raises(recordable.UnsupportedError, match="Upgrade recordable")


def test_every_way_of_reading_asks_for_an_upgrade_and_changes_nothing(later, tmp_path):
    forgery, target = later(Forgery.of(state())), state()
    before = target["model"].weight.clone()
    with upgrade():
        recordable.loads(forgery.stream())
    with upgrade():
        recordable.load(forgery.write(tmp_path))
    with upgrade():
        recordable.restore(target, tmp_path)
    assert torch.equal(target["model"].weight, before)


def test_a_run_does_not_pass_over_a_newer_step(later, tmp_path):
    run = recordable.Run(tmp_path)
    for step in (1, 2):
        run.save(step, state())
    step = reader.open_folder(tmp_path / "step-000002")
    del step.manifest["checksum"]
    (manifest,) = (tmp_path / "step-000002").glob("manifest-*")
    forgery = later(Forgery(step.manifest, step.files, b""))
    manifest.write_bytes(forgery.sealed())
    for path, data in forgery.files.items():
        (manifest.parent / path).unlink()  # It may be linked to the step before.
        (manifest.parent / path).write_bytes(data)
    with upgrade():
        recordable.Run(tmp_path).resume(state())


def test_a_record_that_is_not_newer_still_loads_by_itself(tmp_path):
    newer(MODEL_RECORD, "torch.module")(Forgery.of(state())).write(tmp_path)
    assert recordable.load(tmp_path, at="weight").tolist() == [1, 1]
    recordable.verify(tmp_path)


def test_export_does_not_guess_at_newer_tensors(tmp_path):
    folder = newer(MODEL_RECORD, "torch.tensor")(Forgery.of(state())).write(tmp_path / "exp")
    result = cli("export", folder, tmp_path / "model.safetensors", "--at", "model", code=2)
    assert "Upgrade" in result.err and not (tmp_path / "model.safetensors").exists()


def test_unknown_fields_and_files_are_ignored(tmp_path):
    forgery = Forgery.of(experiment.build(0))
    for path, data in forgery.files.items():
        if path.endswith("record.json"):
            text = re.sub(rb'"(\$|recordable)": ', rb'"later": [1, {"a": null}], \g<0>', data)
            forgery = forgery.with_file(path, text)
    manifest = forgery.with_file("later/file.bin", b"later").manifest
    files = {path: info | {"later": 1} for path, info in manifest["files"].items()}
    forgery = forgery.with_file("later/file.bin", b"later").with_manifest(
        manifest | {"later": 1, "files": files}
    )
    expected, target = experiment.facts(experiment.build(0)), experiment.build(1)
    assert_same(expected, experiment.facts(recordable.load(forgery.write(tmp_path))))
    recordable.restore(target, tmp_path)
    assert_same(expected, experiment.facts(target))


def test_a_codec_that_its_record_does_not_list_has_version_1():
    forgery = edited(Forgery.of(state()), ROOT_RECORD, lambda record: record["codecs"].clear())
    assert recordable.loads(forgery.stream())["weight"].tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:Saved without")
@pytest.mark.parametrize("name", ["python", "numpy", "tensors", "modules", "experiment"])
def test_a_new_record_gives_the_present_version_of_each_of_its_tags(name):
    """Some codecs write the nodes of others, and have to list those too once their version is raised."""
    saved, versions = Forgery.of(goldens.case(name).build(0)), goldens.codec_versions()
    assert all(type(version) is int and version >= 1 for version in versions.values())
    for record, tags in goldens.records_of(saved):
        for tag in tags - {"record", "ref", "gap"}:
            assert record["codecs"].get(tag, 1) == versions[tag], tag


def test_an_array_whose_items_have_another_size_here_is_refused():
    forgery = Forgery.of({"ids": array.array("l", [1, 2])})
    other_size = 12 - array.array("l").itemsize
    forgery = edited(forgery, ROOT_RECORD, lambda record: record["value"]["ids"].update(itemsize=other_size))
    with pytest.raises(recordable.RebuildError, match="on this platform"):
        recordable.loads(forgery.stream())


def test_a_path_class_has_one_name_in_every_version_of_python():
    stored = recordable.dumps([pathlib.Path])
    assert b'"class": "pathlib.Path"' in stored
    assert recordable.loads(stored, trusted=["pathlib.Path"]) == [pathlib.Path]
