import pytest

pytest.importorskip("torchvision")
pytest.importorskip("timm")

from tests.integrations.models import vision
from tests.integrations.models.replay import keys_of, replay


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, gcs_server):
    return replay(vision, tmp_path_factory.mktemp("vision"), [("timm_vit", gcs_server.place())])


@pytest.mark.parametrize("way", ["load", "restore"])
@pytest.mark.parametrize(("name", "form"), [*keys_of(vision.CASES), ("timm_vit", "gs")])
def test_it_computes_the_same_in_a_new_process_offline_and_without_pickle(outcomes, name, form, way):
    assert outcomes[name, form][way] == outcomes[name, form]["original"]
