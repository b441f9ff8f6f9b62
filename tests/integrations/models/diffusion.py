"""Small diffusers models, schedulers and training jobs. Nothing here comes from a hub."""

import tempfile
from functools import partial

import diffusers
import peft
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.training_utils import EMAModel

from tests.integrations.models.replay import FORMS, Case

IMAGES = torch.linspace(-1, 1, 2 * 4 * 8 * 8).view(2, 4, 8, 8).sin()
TEXT = torch.linspace(-1, 1, 2 * 3 * 8).view(2, 3, 8)
TIMES = torch.tensor([3, 500])

_SIZES = {"sample_size": 8, "in_channels": 4, "out_channels": 4}
_BLOCKS = _SIZES | {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}


def _blocks(kind, *names):
    return {
        "down_block_types": [f"{name}Down{kind}Block2D" for name in names],
        "up_block_types": [f"{name}Up{kind.replace('En', 'De')}Block2D" for name in reversed(names)],
    }


MODELS = {
    "UNet2DModel": (_BLOCKS | _blocks("", "", "Attn") | {"dropout": 0.1}, {"timestep": TIMES}),
    "UNet2DConditionModel": (
        _BLOCKS | _blocks("", "CrossAttn", "") | {"cross_attention_dim": 8, "attention_head_dim": 2},
        {"timestep": TIMES, "encoder_hidden_states": TEXT},
    ),
    "AutoencoderKL": (_BLOCKS | _blocks("Encoder", "", ""), {"sample_posterior": True}),
    "VQModel": (_BLOCKS | _blocks("Encoder", "", "") | {"num_vq_embeddings": 8}, {}),
    "DiTTransformer2DModel": (
        _SIZES | _HEADS | {"num_embeds_ada_norm": 4},
        {"timestep": TIMES, "class_labels": torch.tensor([0, 3])},
    ),
    "SD3Transformer2DModel": (
        _SIZES
        | _HEADS
        | {"joint_attention_dim": 8, "caption_projection_dim": 16, "pooled_projection_dim": 8},
        {"timestep": TIMES, "encoder_hidden_states": TEXT, "pooled_projections": TEXT[:, 0]},
    ),
}
SCHEDULERS = """
    DDPM DDIM PNDM LMSDiscrete EulerDiscrete EulerAncestralDiscrete HeunDiscrete KDPM2Discrete DEISMultistep
    DPMSolverMultistep DPMSolverSinglestep UniPCMultistep LCM EDMEuler FlowMatchEulerDiscrete
"""


def build(name, **changes):
    return getattr(diffusers, name)(**MODELS[name][0] | changes)


def forward(model):
    return model(IMAGES, **MODELS[type(model).__name__][1]).sample


def exercise(model):
    """Infer, and take gradients. Also how often the layers ran, which shows recomputing."""
    output, calls = forward(model.eval()), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: calls.append(1))
    forward(model.train()).square().sum().backward()
    settings = {name: getattr(model.config, name) for name in model.config if not name.startswith("_")}
    return output, len(calls), [each.grad for each in model.parameters()], settings


def checkpointing(name):
    model = build(name)
    if name != "VQModel":
        model.enable_gradient_checkpointing()
    return model


def reloaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder)


def lora():
    model = checkpointing("UNet2DConditionModel").requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    return model


def use_lora(model):
    result = exercise(model)
    model.fuse_lora()
    model.unload_lora()
    return result, forward(model.eval())


def sampling(name):
    return {"scheduler": getattr(diffusers, f"{name}Scheduler")(), "sample": IMAGES.clone(), "done": 0}


def sample(state, steps=None):
    scheduler = state["scheduler"]
    if not state["done"]:
        scheduler.set_timesteps(8)
    for time in scheduler.timesteps[state["done"] :][:steps]:
        scale = getattr(scheduler, "scale_model_input", lambda sample, _: sample)
        noise = scale(state["sample"], time).cos()
        state["sample"] = scheduler.step(noise, time, state["sample"]).prev_sample
        state["done"] += 1
    return state["sample"], state["done"]


def training(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(trained, lr=0.01),
        "noise": diffusers.DDPMScheduler(),
        "ema": EMAModel(
            model.parameters(), use_ema_warmup=True, model_cls=type(model), model_config=model.config
        ),
    }


def train(state, steps=3):
    model, optimizer, ema = state["model"].train(), state["optimizer"], state["ema"]
    for _ in range(steps):
        target = state["noise"].add_noise(IMAGES, torch.randn_like(IMAGES), TIMES)
        (forward(model) - target).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.step(model.parameters())
    return model.state_dict(), ema.state_dict()


def start_validating(state):
    train(state)
    state["ema"].store(state["model"].parameters())
    state["ema"].copy_to(state["model"].parameters())


def finish_validating(state):
    state["ema"].restore(state["model"].parameters())
    return state["ema"].cur_decay_value, train(state)


CASES = {
    **{name: Case(partial(checkpointing, name), exercise) for name in MODELS},
    "from_pretrained": Case(
        lambda: reloaded(build("UNet2DModel")), lambda each: exercise(reloaded(each)), forms=FORMS
    ),
    "lora": Case(lora, use_lora),
    **{name: Case(partial(sampling, name), sample, partial(sample, steps=3)) for name in SCHEDULERS.split()},
    "unused_scheduler": Case(partial(sampling, "PNDM"), sample),
    "training": Case(lambda: training(build("UNet2DModel")), train, train),
    "lora_training": Case(lambda: training(lora()), train, train),
    "validating": Case(lambda: training(build("UNet2DModel")), finish_validating, start_validating),
    "output": Case(
        lambda: {"output": build("AutoencoderKL").encode(IMAGES)}, lambda each: each["output"][0].mean
    ),
    "image_processor": Case(VaeImageProcessor, lambda processor: processor.postprocess(IMAGES, "np")),
}
