from contextlib import nullcontext

import pytest

pytest.importorskip("diffusers")
pytest.importorskip("peft")

import diffusers
import torch
from diffusers.models.autoencoders.vae import VectorQuantizer

import recordable
from recordable import RestoreReport, Run
from recordable.trust.allowlist import is_allowlisted
from tests.integrations.models import diffusion
from tests.integrations.models.diffusion import build, lora, reloaded, sample, sampling, train, training
from tests.integrations.models.replay import digest, keys_of, replay

pytestmark = pytest.mark.filterwarnings("error::UserWarning:recordable", "error::UserWarning:tests")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return replay(diffusion, tmp_path_factory.mktemp("diffusion"))


@pytest.mark.parametrize("way", ["load", "restore"])
@pytest.mark.parametrize(("name", "form"), keys_of(diffusion.CASES))
def test_it_computes_the_same_in_a_new_process_offline_and_without_pickle(outcomes, name, form, way):
    assert outcomes[name, form][way] == outcomes[name, form]["original"]


@pytest.mark.parametrize("make", [lora, lambda: reloaded(build("UNet2DModel"))])
def test_a_job_that_has_exported_its_model_resumes_exactly_with_nothing_to_report(tmp_path, make):
    def start(order):
        state = training(make().train())
        for config in (state["model"].config, state["noise"].config):  # As each process has another order.
            config.get("_use_default_values", []).sort(reverse=order)
        (run := Run(tmp_path / "run")).resume(state)
        return run, state

    run, state = start(False)
    train(state)
    state["model"].save_pretrained(tmp_path / "export")
    run.save(3, state)
    expected = digest(train(state))
    run, state = start(True)
    assert run.report == RestoreReport()
    assert digest(train(state)) == expected


def test_where_a_model_came_from_is_not_reported_but_another_setting_is(tmp_path):
    recordable.save(build("AutoencoderKL"), tmp_path)
    assert recordable.restore(reloaded(build("AutoencoderKL")).train(), tmp_path) == RestoreReport()
    with pytest.warns(UserWarning, match="_internal_dict"):
        recordable.restore(live := build("AutoencoderKL", scaling_factor=0.5), tmp_path)
    assert live.config.scaling_factor == live.config["scaling_factor"] == 0.5


@pytest.mark.parametrize("name", [*diffusion.SCHEDULERS.split(), "SASolver"])
def test_a_scheduler_that_has_finished_goes_back_to_an_earlier_step(tmp_path, name):
    saved, live = sampling(name), sampling(name)
    sample(saved, 2)
    sample(live)
    with pytest.warns(UserWarning, match="tau_func") if name == "SASolver" else nullcontext():
        recordable.save(saved, tmp_path)
    scheduler = live["scheduler"]
    assert recordable.restore(live, tmp_path) == RestoreReport() and live["scheduler"] is scheduler
    torch.manual_seed(0)
    expected = digest(sample(saved))
    torch.manual_seed(0)
    assert digest(sample(live)) == expected


def test_a_resume_says_that_it_overwrote_a_changed_noise_schedule(tmp_path):
    (run := Run(tmp_path)).resume(state := {"noise": diffusers.DDPMScheduler()})
    run.save(1, state)
    with pytest.warns(UserWarning, match="beta_end"):
        Run(tmp_path).resume(state := {"noise": diffusers.DDPMScheduler(beta_end=0.5)})
    assert state["noise"].config.beta_end == state["noise"].config["beta_end"] == 0.02


def test_a_scheduler_keeps_what_is_excluded_and_what_was_not_saved(tmp_path):
    saved, live = diffusers.DDIMScheduler(), diffusers.DDIMScheduler()
    saved.set_timesteps(8)
    recordable.save(saved, tmp_path)
    live.added_since = 1
    with pytest.warns(UserWarning, match="added_since"):
        recordable.restore(live, tmp_path, exclude=["timesteps"])
    assert (live.num_inference_steps, len(live.timesteps), live.added_since) == (8, 1000, 1)


def test_a_scheduler_of_another_class_is_reported(tmp_path):
    recordable.save({"noise": diffusers.DDPMScheduler()}, tmp_path)
    with pytest.warns(UserWarning, match="noise"):
        assert "noise" in recordable.restore({"noise": diffusers.DDIMScheduler()}, tmp_path).different


def test_a_loaded_model_with_gradient_checkpointing_can_be_saved_again():
    model = diffusion.checkpointing("UNet2DModel")
    for _ in range(2):
        model = recordable.loads(recordable.dumps(model))
    assert model.is_gradient_checkpointing


def test_weights_that_accelerate_has_offloaded_fail_the_save():
    model = pytest.importorskip("accelerate").cpu_offload(build("UNet2DModel"), "cpu")
    with pytest.raises(recordable.UnsupportedError, match="offloaded"):
        recordable.dumps({"model": model})


@pytest.mark.skipif(torch.__version__ < "2.7", reason="group offloading needs an accelerator there")
def test_weights_that_are_offloaded_to_disk_fail_the_save(tmp_path):
    model = build("UNet2DModel")
    model.enable_group_offload(
        torch.device("cpu"), offload_type="leaf_level", offload_to_disk_path=str(tmp_path)
    )
    with torch.no_grad():
        diffusion.forward(model)
    with pytest.raises(recordable.UnsupportedError, match="offloaded"):
        recordable.dumps({"model": model})


@pytest.mark.parametrize(
    "name",
    [
        "pipelines.pipeline_utils.DiffusionPipeline",
        "pipelines.ddpm.pipeline_ddpm.DDPMPipeline",
        "pipelines.auto_pipeline.AutoPipelineForText2Image",
        "modular_pipelines.modular_pipeline.ModularPipeline",
        "models.auto_model.AutoModel",
        "models.model_loading_utils.load_state_dict",
        "models.modeling_utils.ModelMixin",
        "models.unets.unet_2d.UNet2DModel.from_pretrained",
        "models.attention_dispatch.attention_backend",
        "models.autoencoders.ltx2_diffusion_decoder.LTX2VideoVaeNeighborhoodNattenProcessor",
        "schedulers.scheduling_ddpm.DDPMScheduler.from_pretrained",
        "training_utils.EMAModel.from_pretrained",
        "configuration_utils.ConfigMixin.load_config",
        "hooks.group_offloading.ModuleGroup",
        "loaders.lora_pipeline.StableDiffusionLoraLoaderMixin",
        "utils.loading_utils.load_image",
        "utils.dynamic_modules_utils.get_class_from_dynamic_module",
        "utils.hub_utils.PushToHubMixin",
    ],
)
def test_nothing_that_downloads_or_opens_a_file_is_allowlisted(name):
    assert not is_allowlisted(f"diffusers.{name}")


def test_a_layer_whose_constructor_reads_a_file_is_refused_as_a_value():
    with pytest.raises(recordable.UntrustedError, match="VectorQuantizer"):
        recordable.loads(recordable.dumps(VectorQuantizer))
