"""Checkpoints that released versions wrote still give their values. `write.py` says how to add one."""

import io
import json
import math
import pkgutil
import random
import re
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import recordable
from recordable import families, hocon, integrations
from tests.codecs.likeness import assert_same
from tests.distributed.launch import on_ranks
from tests.format import goldens, write
from tests.format.cases import run, sharded, stream
from tests.processes import ROOT, run_code

DIGESTS = {
    "cloud": "62165cc3a5e41a60f26905c55f229b6a",
    "experiment": "098c0db277576ff7bc0c61f34cad0ab2",
    "keras": "89e44cc725273a52a0a8f857535134c4",
    "lightning": "9756d0ef831a8c8cd285a96eae4242d7",
    "modules": "315d5098eb75b76cfebd85af63388033",
    "numpy": "3bc8ea76efbcc754107ad0949ad0f2c0",
    "pandas": "305337c2f2040f56e48f51529af3241e",
    "pickled": "865b68beb0aace86636465c65b6f8e8e",
    "protocol": "3cad55706aab2597bf73de2bf325c9db",
    "pyarrow": "0ddb08180f16b9303585e022b1067208",
    "python": "4df5b586ff2326f8f9de48842aca7553",
    "pytorch_lightning": "8c084b0192210275154861e48158f07c",
    "quantized": "18b891dd0ad8528cf260e6529de01912",
    "run": "0e50748eed00337fff12b9187d8f1ad7",
    "scipy": "a9c915a7ea6d46c285ca49eae38ca355",
    "script": "55626f9f81fa3b2e26aaa4403b0f1eee",
    "sentencepiece": "94203d278b087ad484c45ddf6a69f4fc",
    "sharded": "c19bdfefce2855c7a928eb7324b5d918",
    "sklearn": "ddd40067a6ae3a71d298c760328388bc",
    "stream": "66c4db9e6dcf1acc72c727eed5050b9b",
    "tensorflow": "eb90821d88c37da78ab8963d3c4d17bc",
    "tensors": "23de99806ded3391dcfb43c61445e49e",
    "tokenizers": "d9860a7ce65710e64a30dacb040394bf",
    "torchdata": "4969d82f22079fd78560e31334bca33d",
    "torchmetrics": "409e2b4ad5d769e38ab1ecd1e1c270d8",
    "transformers": "78c8de7c6b10b17969019133742ef4e0",
}

IN_A_CHILD = ("keras", "tensorflow")
"""A process has one Keras back end, and TensorFlow is heavy."""

NEVER_A_NODE = {"tokenizers.object", "transformers.object", "transformers.trainer"}
"""The first two write `object` nodes, and the last only refuses."""

DRAWS_OF_SEED_4 = [1013818839, 932136058, 361530]

CHILD = """
    import json, sys
    from tests.format import goldens

    name, scratch = sys.argv[1:]
    if name == "keras":
        goldens.keep_keras_on_torch()
    goldens.check(name, scratch)
    print(json.dumps(goldens.codec_versions()))
"""

pytestmark = pytest.mark.filterwarnings("ignore:This was saved with")


def require(name):
    if package := goldens.lacking(name):
        pytest.skip(f"{package} is not installed")


@pytest.fixture(scope="module")
def stored_tags(tmp_path_factory):
    """Each tag that is on a node, with its version."""
    scratch = tmp_path_factory.mktemp("golden")
    checkpoints = (each for name in goldens.STORED for each in goldens.checkpoints_of(name, scratch))
    records = (record for checkpoint in checkpoints for record in goldens.records_of(checkpoint))
    return {(tag, record["codecs"].get(tag, 1)) for record, tags in records for tag in tags}


def documented_tags(heading):
    section = (ROOT / "docs/format.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\| ([^|]*) \|", section, re.MULTILINE)
    return {tag for cell in first_cells for tag in re.findall(r"`([\w.]+)`", cell)}


def assert_covered(versions, stored_tags):
    assert versions.keys() - documented_tags("Tags") == set(), "Add these to docs/format.md."
    wanted = {
        (tag, each)
        for tag, last in versions.items()
        for each in range(1, last + 1)
        if tag not in NEVER_A_NODE
    }
    assert wanted - stored_tags == set(), "Add a golden checkpoint for these."


def test_no_golden_checkpoint_is_ever_changed():
    assert {name: goldens.digest(path) for name, path in goldens.STORED.items()} == DIGESTS


@pytest.mark.parametrize("name", sorted(goldens.STORED.keys() - {*IN_A_CHILD, "run", "stream"}))
def test_load_and_restore_give_the_saved_values(name, tmp_path):
    require(name)
    goldens.check(name, tmp_path)


@pytest.mark.parametrize("name", IN_A_CHILD)
def test_so_do_those_of_keras_and_tensorflow_which_cover_their_codecs(name, stored_tags, tmp_path):
    require(name)
    versions = json.loads(run_code(CHILD, name, tmp_path, KERAS_HOME=str(tmp_path)).splitlines()[-1])
    assert any(tag.startswith(name) for tag in versions)
    assert_covered(versions, stored_tags)


def test_every_version_of_every_other_codec_is_documented_and_in_a_golden_checkpoint(stored_tags):
    optional = {module.name for module in pkgutil.iter_modules(integrations.__path__)} - {*IN_A_CHILD}
    for family in ("python", "numpy", "torch", "pyhocon", "protocol", "config", *filter(find_spec, optional)):
        families.load_family(family)
    assert_covered(goldens.codec_versions(), stored_tags)


def test_the_page_lists_no_tag_that_is_not_stored(stored_tags):
    assert documented_tags("Tags") - NEVER_A_NODE == {tag for tag, _ in stored_tags} - {"record", "ref"}


def test_every_tag_of_a_config_is_documented_and_in_a_golden_checkpoint(tmp_path):
    (file,) = goldens.folder_of("protocol", tmp_path).rglob("config.conf")
    stored = set(re.findall(r'"\$": "(\w+)"', file.read_text()))
    assert stored == documented_tags("config.conf") == {*hocon.tree._TAGS.values(), "tree", "root"}


def test_a_manifest_keeps_its_metadata():
    assert recordable.inspect(goldens.STORED["experiment"]).metadata == {"note": "golden", "loss": math.inf}


def test_a_stream_loads_and_is_left_at_its_end():
    file = io.BytesIO(goldens.STORED["stream"].read_bytes() + b"more")
    assert_same(stream.build(0), recordable.loads(file))
    assert file.read() == b"more"


def test_a_run_knows_its_steps_and_passes_over_the_abandoned_best(tmp_path):
    stored = recordable.Run(goldens.folder_of("run", tmp_path))
    assert stored.steps() == [1, 2, 4]
    assert [stored.load(which)["weight"].tolist() for which in ("latest", "best", 3)] == [
        [4, 5],
        [2, 3],
        [3, 4],
    ]


def test_a_run_resumes_to_the_known_draws_and_batches_and_goes_on(tmp_path):
    stored, state = recordable.Run(goldens.folder_of("run", tmp_path)), run.build(0)
    assert stored.resume(state) == 4
    assert [
        random.getrandbits(32),
        np.random.randint(10**9),
        torch.randint(10**6, ()).item(),
    ] == DRAWS_OF_SEED_4
    assert state["weight"].tolist() == [4, 5]
    assert [batch.tolist() for batch in state["loader"]] == [[6, 9], [0, 2]]
    stored.save(5, state)
    assert stored.steps() == [1, 2, 4, 5]


def test_each_of_two_ranks_gets_its_shards_and_its_own_generator(tmp_path):
    assert on_ranks(2, sharded.restore_together, goldens.folder_of("sharded", tmp_path)) == [
        ({"rows": [[0, 1], [2, 3], [4, 5]], "columns": [[0, 1], [3, 4]], "one_row": [[0, 1]]}, 7),
        ({"rows": [[6, 7], [8, 9]], "columns": [[2], [5]], "one_row": []}, 107),
    ]


def test_the_writer_refuses_to_overwrite():
    with pytest.raises(SystemExit, match="kept for good"):
        write.write("python")
