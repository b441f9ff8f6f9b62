"""torchao's tensors follow `__tensor_flatten__`, so they need no codec of their own, and no `register`."""

import json

import pytest
import torch
from torch import nn

import recordable
from recordable.trust.allowlist import is_allowlisted
from tests.codecs.likeness import NOTHING_TO_REPORT, restored
from tests.processes import run_code

pytest.importorskip("torchao")
from tests.integrations.torchao_parts import (
    CONFIGS,
    OPTIMIZERS,
    PREPARATIONS,
    aware_training,
    outputs,
    quantized,
    train,
    training,
)


def test_weights_and_moments_load_in_a_new_process_without_trust(tmp_path):
    models, jobs = (
        {name: quantized(name, 0) for name in CONFIGS},
        {name: training(name, 0) for name in OPTIMIZERS}
        | {name: aware_training(name, 0) for name in PREPARATIONS},
    )
    for job in jobs.values():
        train(job, 2)
    recordable.save([models, jobs], tmp_path)
    code = """
        import json, sys, recordable
        models, jobs = recordable.load(sys.argv[1])
        from tests.integrations.torchao_parts import outputs, train
        print(json.dumps([list(map(outputs, models.values())), [train(job, 2) for job in jobs.values()]]))
    """
    expected = [list(map(outputs, models.values())), [train(job, 2) for job in jobs.values()]]
    assert json.loads(run_code(code, tmp_path).splitlines()[-1]) == expected


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    "as_saved", [lambda model: model, nn.Module.state_dict], ids=["module", "state_dict"]
)
def test_quantized_weights_are_restored_in_place(name, as_saved, tmp_path):
    saved, target = quantized(name, 0), quantized(name, 1)
    weight = target[0].weight
    assert restored(target, as_saved(saved), tmp_path) == NOTHING_TO_REPORT
    assert outputs(target) == outputs(saved) and target[0].weight is weight


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_low_bit_optimizer_resumes_bit_for_bit(name, steps_before, tmp_path, recwarn):
    unbroken, resumed = training(name, 0), training(name, 1)
    train(unbroken, 3)
    recordable.Run(tmp_path).save(3, unbroken)
    train(resumed, steps_before)
    recordable.Run(tmp_path).resume(resumed)
    assert type(resumed["optimizer"].state[resumed["model"].weight]["exp_avg"]) is not torch.Tensor
    assert train(resumed, 3) == train(unbroken, 3)
    assert not [each for each in recwarn if "resuming" in str(each.message)]


@pytest.mark.filterwarnings("error:Resumed")
@pytest.mark.parametrize("name", PREPARATIONS)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_quantization_aware_training_resumes_bit_for_bit(name, steps_before, tmp_path):
    unbroken, resumed = aware_training(name, 0), aware_training(name, 1)
    train(unbroken, 3)
    recordable.Run(tmp_path).save(3, unbroken)
    train(resumed, steps_before)
    recordable.Run(tmp_path).resume(resumed)
    assert train(resumed, 3) == train(unbroken, 3)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_loads_without_trust(name):
    assert recordable.loads(recordable.dumps(config := CONFIGS[name]())) == config


@pytest.mark.parametrize(
    "name",
    [
        "core.config.config_from_dict",
        "quantization.quant_api.quantize_",
        "quantization.autoquant.AutoQuantizableLinearWeight",
        "optim.cpu_offload.CPUOffloadOptimizer",
        "kernel.autotuner._load_best_configs",
        "utils.benchmark_model",
        "_models.sam2.build_sam.build_sam2_hf",
        "prototype.quant_logger.quant_logger.ActivationLoggingTensor",
    ],
)
def test_nothing_that_imports_compiles_or_opens_a_file_is_allowlisted(name):
    assert not is_allowlisted(f"torchao.{name}")


@pytest.mark.parametrize(
    ("saved", "live"), [("int8", "float8"), ("int8", "int4"), (None, "int8"), ("int8", None)]
)
def test_another_quantization_is_a_mismatch_or_is_reported(saved, live, tmp_path):
    def build(name, seed):
        return (
            quantized(name, seed) if name else nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
        )

    target = build(live, 1)
    before = outputs(target)
    try:
        report = restored(target, build(saved, 0), tmp_path)
    except recordable.MismatchError as error:
        assert "0/weight" in str(error) and outputs(target) == before
    else:
        assert {"0/weight", "2/weight"} <= {*report.different}
