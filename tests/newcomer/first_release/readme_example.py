import torch
import recordable

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": model, "optimizer": optimizer, "config": {"batch_size": 32}}

recordable.save(state, "exp")  # or "gs://bucket/exp"
rebuilt = recordable.load("exp")  # no model-building code; the optimizer is bound to the model
recordable.restore(state, "exp")  # or into live objects, in place

with recordable.Run("runs/exp", keep_last=3, keep_best=1, metric="loss", mode="min") as run:
    for step in range(run.resume(state), 100):  # 0 on a new run
        loss = (model(torch.randn(32, 8)) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (step + 1) % 20 == 0:
            run.save(step + 1, state, metrics={"loss": loss})
