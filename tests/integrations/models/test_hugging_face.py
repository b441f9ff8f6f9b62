import pytest

pytest.importorskip("transformers")
pytest.importorskip("peft")

import torch
import transformers

import recordable
from tests.integrations.models import hugging_face
from tests.integrations.models.replay import keys_of, replay

IN_THE_CLOUD = ("LlamaForCausalLM", "wordpiece", "config", "lora_training")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, gcs_server):
    clouds = [(name, gcs_server.place()) for name in IN_THE_CLOUD]
    return replay(hugging_face, tmp_path_factory.mktemp("hugging_face"), clouds)


@pytest.mark.parametrize("way", ["load", "restore"])
@pytest.mark.parametrize(
    ("name", "form"), keys_of(hugging_face.CASES) + [(name, "gs") for name in IN_THE_CLOUD]
)
def test_it_computes_the_same_in_a_new_process_offline_and_without_pickle(outcomes, name, form, way):
    assert outcomes[name, form][way] == outcomes[name, form]["original"]
