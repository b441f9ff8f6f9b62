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
from recordable import hocon, integrations, plugins
from tests.codecs.likeness import assert_same
from tests.devices.mocked_generators import Backend
from tests.distributed.launch import on_ranks
from tests.format import goldens, write
from tests.format.cases import coded, mirrored, noted, run, sharded, stages, stream
from tests.processes import ROOT, run_code

DIGESTS = {
    "coded": "3cebcd1575bdc3338841a81b4fbbaba9",
    "accelerate": "3c2937a6a036385df3ce61bfd983712c",
    "cloud": "60193a604dfa94fc9e062b46ee45b8dd",
    "dataset": "165b66cf6addf978f20340bbaf48ddc5",
    "diffusers": "75b4207e3b2be9c3d3c61e4b7abbb97d",
    "experiment": "a7413ba40f4c274467b03c30d38db607",
    "generators": "4ff589a08b5ea8de8166430f2f5832de",
    "gymnasium": "77252ad79e979b35ee80490319b59b9f",
    "keras": "c2a1496db2289786eec634f6478fae1f",
    "lightning": "632cdddd7aad571c8baa411f5cee408d",
    "lightning_resumed": "dcaa3099714d3c4bd6f32a795b8313d5",
    "mirrored": "ff80048b40072d955f180c58661e2fab",
    "modules": "ec76cb3b067df7ec8452768e147b9dbd",
    "noted": "351007ed0184baf2e85327f0ae16e730",
    "numpy": "b8ee824cc88a04f09873d2b01a32f138",
    "omegaconf": "d2386f29f2e74dedd70812aedcd8428a",
    "omegaconf_objects": "d1eeb15ca50d1dbaefea571ccf312b38",
    "packed": "693b8c57d497c96e98effd46c96d52d0",
    "pandas": "00eec5d055ab45989846aff62c6a750b",
    "pickled": "7107a30a8d0c9fed1db8bacb571d5b95",
    "polars": "607062e7c4c88f823bec24da855be614",
    "polars_object": "44717780905a72326576d16d32744b22",
    "protocol": "d099c07333de012059cc4c77312e7df1",
    "pyarrow": "2e4e55a583b9fcd89d55c5618282a24d",
    "python": "0ffe979b92935dc0021042b0abe81259",
    "pytorch_lightning": "16f44de9b9c044c02b6bc6eedf12ee0b",
    "quantized": "03096d2b6f463e264d7da215012af8dc",
    "run": "118ce0018d9862c13278bfed9210aae1",
    "scipy": "c1397f87fb3981c52ea791a4ed4bbdf5",
    "script": "752abe361b19d5c0c7eadacaf557346a",
    "sentence_transformers": "41c61d1b0f6bd9c128b50e94fda4f466",
    "sentencepiece": "9a05147d9a07e0851d7121a4a34def4d",
    "sharded": "c9ccdea1cd71c116a7d9a676521d4fac",
    "sklearn": "4b20aa268bfc21f7044575ee503329fb",
    "stages": "860a4c2abf3326e5b0c2225aca77fd18",
    "stream": "ea69cfb05713e06a7d29ad2f4e8fa46e",
    "subclasses": "4317e2c86d5fef7018794e67fda9f769",
    "tensorflow": "cc69f9fa42fc7bab2071492fedf4ec9e",
    "tensors": "4e815969c5949788cfd0286a3873b1e9",
    "tokenizers": "734f43e3330c5706f6be7f2d19d5b97d",
    "torchdata": "6c48c9ae5c89a79008fb8d5e1ddcbfd7",
    "torchmetrics": "831b8d4df0ee7244cdb6f335fecd92bf",
    "trainer": "2f31ce2d757650d0151dd272f4de762c",
    "transformers": "ec89d8201da072abc4e5dfead15992ce",
    "unplugged": "3dc041d3c3fa3c479863c4323a4df2a4",
    "annotated": "899c08d5bb2203147e63978fa735e8ee",
    "zones": "436af1df6f69a9d3ca56fede853dd153",
}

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


@pytest.mark.parametrize(
    "name",
    sorted(
        goldens.STORED.keys() - {*goldens.IN_A_CHILD, "generators", "mirrored", "run", "stream", "trainer"}
    ),
)
def test_load_and_restore_give_the_saved_values(name, tmp_path):
    require(name)
    goldens.check(name, tmp_path)


@pytest.mark.parametrize("name", goldens.IN_A_CHILD)
@pytest.mark.slow
def test_so_do_those_of_keras_and_tensorflow_which_cover_their_codecs(name, stored_tags, tmp_path):
    require(name)
    versions = json.loads(run_code(CHILD, name, tmp_path, KERAS_HOME=str(tmp_path)).splitlines()[-1])
    assert any(tag.startswith(name) for tag in versions)
    assert_covered(versions, stored_tags)


def test_every_version_of_every_other_codec_is_documented_and_in_a_golden_checkpoint(stored_tags):
    optional = {module.name for module in pkgutil.iter_modules(integrations.__path__)} - {*goldens.IN_A_CHILD}
    for plugin in ("python", "numpy", "torch", "pyhocon", "protocol", "config", *filter(find_spec, optional)):
        plugins.load_plugin(plugin)
    assert_covered(goldens.codec_versions(), stored_tags)


def test_the_page_lists_no_tag_that_is_not_stored(stored_tags):
    assert documented_tags("Tags") - NEVER_A_NODE == {tag for tag, _ in stored_tags} - {"record", "ref"}


def test_every_tag_of_a_config_is_documented_and_in_a_golden_checkpoint(tmp_path):
    (file,) = goldens.folder_of("protocol", tmp_path).rglob("config.conf")
    stored = set(re.findall(r'"\$": "(\w+)"', file.read_text()))
    assert stored == documented_tags("config.conf") == {*hocon.tree._TAGS.values(), "tree", "root"}


def test_a_manifest_keeps_its_metadata():
    assert recordable.inspect(goldens.STORED["experiment"]).metadata == {"note": "golden", "loss": math.inf}


@pytest.mark.filterwarnings("error:The code of")
def test_a_manifest_keeps_its_provenance_and_its_code_still_runs(tmp_path):
    described = recordable.inspect(folder := goldens.folder_of("coded", tmp_path))
    assert described.provenance["script"] == "write.py" and len(described.provenance["commit"]) == 40
    assert described.external == ["data"]
    assert type(recordable.load(folder)["model"]) is coded.Scaled
    model = recordable.load(folder, allow_code=True)["model"]
    assert model(21) == 42 and not isinstance(model, coded.Scaled)
    assert set(recordable.inspect(goldens.STORED["experiment"]).provenance.values()) == {None}


def test_a_stream_loads_and_is_left_at_its_end():
    file = io.BytesIO(goldens.STORED["stream"].read_bytes() + b"more")
    assert_same(stream.build(0), recordable.loads(file))
    assert file.read() == b"more"


def test_the_generator_of_the_current_device_goes_to_the_one_that_is_current_now(tmp_path):
    cuda, xpu, mps = backends = Backend(2), Backend(1), Backend(1)
    for each in backends:
        each.draw()
    with cuda.as_that_of("cuda"), xpu.as_that_of("xpu"), mps.as_that_of("mps"):
        recordable.restore({"rng": recordable.RngState()}, goldens.folder_of("generators", tmp_path))
    first_draws = [torch.rand(1, generator=torch.Generator().manual_seed(seed)).item() for seed in (1, 0, 0)]
    assert [each.draw() for each in backends] == first_draws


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


def test_a_run_knows_its_forked_lost_and_unhealthy_steps(tmp_path):
    folder = goldens.folder_of("mirrored", tmp_path)
    stored, state = recordable.Run(folder, keep_last=1), mirrored.build(1)
    assert stored.steps() == [1, 4, 5, 6]
    with pytest.warns(UserWarning, match="step 1 .* for the best.* in step 9"):
        stored.load("best")
    with pytest.warns(UserWarning, match=r"^Resumed from step 6. It has a NaN in weight,.*step=5"):
        stored.resume(state)
    stored.save(7, mirrored.build(0))  # The mask has always been NaN.
    assert sorted(each.name for each in folder.iterdir()) == ["step-000007", "step-000009"]


def test_a_steps_note_tells_a_changed_setting_from_a_counter(tmp_path):
    stored, state = recordable.Run(goldens.folder_of("noted", tmp_path)), noted.build(1)
    state["limit"] = 500
    with pytest.warns(UserWarning, match="saved values were restored: limit"):
        stored.resume(state)
    assert stored.report == recordable.RestoreReport(overwritten=["limit"])


def test_a_trainer_goes_on_from_its_step_and_knows_its_best(tmp_path):
    require("trainer")
    case, folder = goldens.case("trainer"), goldens.folder_of("trainer", tmp_path)
    assert recordable.Run(folder).steps() == [3, 6]
    (unbroken := case.build(tmp_path / "unbroken")).train()
    (resumed := case.build(folder)).train(resume_from_checkpoint=True)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())
    assert resumed.state.best_model_checkpoint == str(folder / "step-000003")


@pytest.mark.slow
def test_each_of_two_ranks_gets_its_shards_and_its_own_generator(tmp_path):
    assert on_ranks(2, sharded.restore_together, goldens.folder_of("sharded", tmp_path)) == [
        ({"rows": [[0, 1], [2, 3], [4, 5]], "columns": [[0, 1], [3, 4]], "one_row": [[0, 1]]}, 7),
        ({"rows": [[6, 7], [8, 9]], "columns": [[2], [5]], "one_row": []}, 107),
    ]


@pytest.mark.slow
def test_each_of_two_stages_gets_its_own_part(tmp_path):
    found = on_ranks(2, stages.restore_together, goldens.folder_of("stages", tmp_path))
    assert found == [
        stages.facts(stages.build(0, [rank])) | {"tables": rows, "first": rank}
        for rank, rows in enumerate([[[0, 1], [2, 3]], [[4, 5]]])
    ]


def test_the_writer_refuses_to_overwrite():
    with pytest.raises(SystemExit, match="kept for good"):
        write.write("python")
