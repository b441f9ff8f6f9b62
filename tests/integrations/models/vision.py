"""Models of timm and torchvision, with no pretrained weights."""

from functools import partial

import timm.optim
import timm.scheduler
import timm.utils
import torch
import torchvision
from torchvision.transforms import v2

from tests.integrations.models.replay import FORMS, Case

IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def warm_up(model):
    """This moves the running statistics."""
    model.train()(IMAGES)


def look(model):
    return model.eval()(IMAGES), model.train()(IMAGES)


def classifier(make, name, forms=("entry",), **settings):
    return Case(partial(make, name, num_classes=5, **settings), look, warm_up, forms)


def new_head():
    model = torchvision.models.squeezenet1_1().requires_grad_(False)
    model.classifier[1] = torch.nn.Conv2d(512, 3, 1)
    return model


def detector():
    sizes = {"min_size": 64, "max_size": 64, "box_score_thresh": 0.0}
    return torchvision.models.get_model("fasterrcnn_mobilenet_v3_large_fpn", weights_backbone=None, **sizes)


def timm_training():
    model = timm.create_model("test_resnet", num_classes=5)
    optimizer = timm.optim.create_optimizer_v2(model, "lamb", lr=0.01)
    scheduler = timm.scheduler.CosineLRScheduler(optimizer, 8, warmup_t=2)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "average": timm.utils.ModelEmaV3(model),
        "epoch": 0,
    }


def train(state):
    for _ in range(2):
        state["model"](IMAGES).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["average"].update(state["model"])
        state["epoch"] += 1
        state["scheduler"].step(state["epoch"])
    return state["average"].state_dict()


def augmentation():
    return v2.Compose(
        [v2.RandomResizedCrop(16), v2.RandAugment(), v2.ToDtype(torch.float32), v2.Normalize([0.5], [0.2])]
    )


def older_augmentation():
    kinds = torchvision.transforms
    return kinds.Compose([kinds.Resize(20), kinds.RandomCrop(16), kinds.ColorJitter(0.2)])


CASES = {
    "shufflenet": classifier(torchvision.models.get_model, "shufflenet_v2_x0_5", FORMS),
    **{name: classifier(torchvision.models.get_model, name) for name in ("resnet18", "mobilenet_v3_small")},
    "vision_transformer": Case(partial(torchvision.models.VisionTransformer, 64, 16, 2, 2, 16, 24), look),
    "new_head": Case(new_head, look),
    "detector": Case(detector, lambda model: model.eval()(IMAGES)),
    "transforms": Case(augmentation, lambda transform: transform(IMAGES), forms=FORMS),
    "older_transforms": Case(older_augmentation, lambda transform: transform(IMAGES)),
    "timm_vit": classifier(timm.create_model, "test_vit", FORMS, img_size=64, drop_path_rate=0.2),
    **{
        f"timm_{name}": classifier(timm.create_model, f"test_{name}")
        for name in ("convnext", "efficientnet", "nfnet", "byobnet")
    },
    "timm_features": Case(partial(timm.create_model, "test_resnet", features_only=True), look, warm_up),
    "timm_training": Case(timm_training, train, train),
}
