"""Small jobs made with libraries that have no plugin. Each returns its state, and a function that takes a step."""

import torch
from torch import nn


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))


def descend(model, optimizer):
    optimizer.zero_grad()
    (loss := model(torch.randn(6, 4)).square().mean()).backward()
    optimizer.step()
    return loss.item()


def optimizing(make):
    def job(library):
        optimizer = make(library, (model := network()).parameters())
        getattr(optimizer, "train", int)()
        return {"model": model, "optimizer": optimizer}, lambda: descend(model, optimizer)

    return job


def warming_up(library):
    optimizer = torch.optim.AdamW((model := network()).parameters())
    schedule, warmup = (
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        library.LinearWarmup(optimizer, 9),
    )

    def step():
        loss = descend(model, optimizer)
        with warmup.dampening():
            schedule.step()
        return loss

    return {"warmup": warmup, "schedule": schedule, "model": model, "optimizer": optimizer}, step


def averaging(make, weights_of):
    def job(library):
        optimizer, average = torch.optim.SGD((model := network()).parameters(), 0.1), make(library, model)

        def step():
            descend(model, optimizer)
            average.update()
            return [each.tolist() for each in weights_of(average)]

        return {"average": average, "model": model, "optimizer": optimizer}, step

    return job


def on_a_sphere(library):
    """Only the optimizer holds the point."""
    point = library.ManifoldParameter(library.Sphere().random(4))
    optimizer = library.optim.RiemannianAdam([point], lr=0.1, stabilize=3)
    return {"optimizer": optimizer}, lambda: descend(lambda batch: batch @ point, optimizer)


def measuring(library):
    """Its metrics share their state in pairs."""
    kinds = library.Precision, library.Recall, library.AUROC, library.AveragePrecision
    metric = library.MetricCollection([kind("binary") for kind in kinds])

    def step():
        metric.update(torch.rand(8), torch.arange(8) % 2)
        return {name: each.item() for name, each in metric.clone().compute().items()}

    return {"metric": metric}, step


def accelerating(library):
    optimizer = torch.optim.AdamW((model := network()).parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, schedule = library.Accelerator(cpu=True).prepare(model, optimizer, schedule)

    def step():
        loss = descend(model, optimizer)
        schedule.step()
        return loss

    return {"model": model, "optimizer": optimizer, "schedule": schedule}, step


JOBS = {
    "accelerate": accelerating,
    "ema_pytorch": averaging(
        lambda library, model: library.EMA(model, update_after_step=1, update_every=1),
        lambda average: average.ema_model.parameters(),
    ),
    "geoopt": on_a_sphere,
    "prodigyopt": optimizing(lambda library, weights: library.Prodigy(weights)),
    "pytorch_optimizer Lookahead": optimizing(
        lambda library, weights: library.Lookahead(torch.optim.Adam(weights), k=3)
    ),
    "pytorch_optimizer Ranger21": optimizing(lambda library, weights: library.Ranger21(weights, 20)),
    "pytorch_optimizer SOAP": optimizing(lambda library, weights: library.SOAP(weights)),
    "pytorch_warmup": warming_up,
    "schedulefree AdamW": optimizing(lambda library, weights: library.AdamWScheduleFree(weights)),
    "schedulefree wrapper": optimizing(
        lambda library, weights: library.ScheduleFreeWrapper(torch.optim.SGD(weights, 0.01, momentum=0.5))
    ),
    "torch_ema": averaging(
        lambda library, model: library.ExponentialMovingAverage(model.parameters(), 0.9),
        lambda average: average.shadow_params,
    ),
    "torchmetrics": measuring,
}
"""By the name of the library, which each is called with."""
