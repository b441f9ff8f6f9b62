import pytest

pytest.importorskip("einops")

from einops.layers.torch import Reduce

import recordable
from recordable import RestoreReport
from recordable.trust.allowlist import is_allowlisted
from tests.integrations.models import einops_layers
from tests.integrations.models.einops_layers import IMAGES, mixer
from tests.integrations.models.replay import keys_of, replay


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return replay(einops_layers, tmp_path_factory.mktemp("einops"))


@pytest.mark.parametrize("way", ["load", "restore"])
@pytest.mark.parametrize(("name", "form"), keys_of(einops_layers.CASES))
def test_it_computes_the_same_in_a_new_process_offline_and_without_pickle(outcomes, name, form, way):
    assert outcomes[name, form][way] == outcomes[name, form]["original"]


@pytest.mark.parametrize("attributes", [False, True])
def test_only_a_layer_that_computes_something_else_is_reported(tmp_path, attributes):
    recordable.save(mixer(), tmp_path)
    live = mixer()
    assert recordable.restore(live, tmp_path, attributes=attributes) == RestoreReport()
    live[2] = Reduce("b t d -> b d", "mean")
    with pytest.warns(UserWarning, match="reduction"):
        assert recordable.restore(live, tmp_path, attributes=attributes).different == ["2/reduction"]


def doubled(module, inputs, output):
    return 2 * output


def test_a_layer_with_a_hook_is_a_gap_since_einops_would_drop_the_hook(tmp_path):
    saved, live = mixer(), mixer()
    for model in (saved, live):
        model[2].register_forward_hook(doubled)
    with pytest.warns(UserWarning, match="hooks"):
        recordable.save(saved, tmp_path)
    with pytest.raises(recordable.RebuildError, match="provide="):
        recordable.load(tmp_path)
    recordable.restore(live, tmp_path)
    for model in (live, recordable.load(tmp_path, provide={"2": live[2]})):
        assert model(IMAGES).equal(saved(IMAGES))


@pytest.mark.parametrize(
    "name", ["tests.run_tests.run", "tests.run_tests.main", "_backends.get_backend", "layers.keras.Rearrange"]
)
def test_nothing_that_runs_commands_or_imports_a_framework_is_allowlisted(name):
    assert not is_allowlisted(f"einops.{name}")
