"""The function that gradient checkpointing leaves in a model, and a scheduler that is about to sample."""

import diffusers
import torch

from tests.format.making import filled, module_facts


def build(shift):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [2]}
    model = diffusers.UNet2DModel(**blocks, layers_per_block=1, norm_num_groups=1, add_attention=False)
    model.enable_gradient_checkpointing()
    scheduler = diffusers.DDIMScheduler(num_train_timesteps=8)
    scheduler.set_timesteps(2 + shift)
    return {"block": filled(model.down_blocks[0], shift), "scheduler": scheduler}


def facts(state):
    output, _ = state["block"](torch.arange(8.0).view(1, 2, 2, 2), torch.ones(1, 8))
    return [module_facts(state["block"]), output.tolist(), state["scheduler"].timesteps.tolist()]
