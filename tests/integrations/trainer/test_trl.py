"""TRL's trainers with the mixin."""

import pytest

import recordable
from tests.integrations.trainer import parts
from tests.integrations.trainer.parts import crash, mixed, trained
from tests.integrations.trainer.trl_parts import build

pytestmark = pytest.mark.filterwarnings("error:(Resumed|Saved|Step):UserWarning")

JOBS = [
    *((name, {}) for name in ("SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO")),
    ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    ("GRPO", {"num_iterations": 2}),
]


@pytest.mark.parametrize(("name", "changes"), JOBS, ids=str)
def test_a_resumed_trainer_ends_as_an_unbroken_stock_one(tmp_path, name, changes):
    changes = changes | {"max_steps": 8}
    crash(build(name, tmp_path / "run", mixed, **changes), 5)
    resumed = trained(build(name, tmp_path / "run", mixed, **changes), True)
    assert resumed == trained(build(name, tmp_path / "stock", save_strategy="no", **changes))


def test_a_resume_in_the_middle_of_a_batch_of_completions_warns(tmp_path):
    crash(build("GRPO", tmp_path, mixed, num_iterations=3), 5)
    with pytest.warns(UserWarning, match="batch of completions"):
        crash(build("GRPO", tmp_path, mixed, num_iterations=3), 5)


def test_a_fine_tuned_adapter_loads_with_default_trust(tmp_path):
    ended = trained(build("SFT", tmp_path, mixed, given={"peft_config": parts.lora_config()}, max_steps=2))
    assert parts.digest(recordable.load(tmp_path, at="model")) == ended
