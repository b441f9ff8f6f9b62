"""A device with no addresses. torch's own `lazy` is built as XLA is, and needs no hardware."""

from tests.processes import run_code

SETUP = """
    import sys, torch, recordable, torch._lazy.ts_backend
    from torch import nn

    torch._lazy.ts_backend.init()  # It cannot be undone, so each test has a process of its own.
    folder = sys.argv[1]

    def same(first, second):
        return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, second, strict=True))
"""


def test_a_job_is_saved_loaded_and_restored_through_plain_copies(tmp_path):
    code = """
    def job(device):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
        model[2].weight = model[0].weight
        base = torch.rand(1100, 1000).to(device)
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        return {"model": model, "optimizer": optimizer, "data": [base, base.T[1:], base[0] > 0.5]}

    def tensors(state):
        moments = [each["exp_avg"] for each in state["optimizer"].state.values()]
        return [*state["model"].parameters(), *moments, *state["data"]]

    for old, new in (("lazy", "lazy"), ("cpu", "lazy"), ("lazy", "cpu")):
        saved, live = job(old), job(new)
        saved["model"](torch.ones(4).to(old)).sum().backward()
        saved["optimizer"].step()
        with recordable.Run(f"{folder}/{old}-{new}", background=old == new) as run:
            run.save(1, saved)
            run.resume(live)
            assert run.report == recordable.RestoreReport(), run.report
        for state in (live, run.load(device=new)):
            assert same(tensors(state), tensors(saved))
            assert {each.device.type for each in tensors(state)} == {new}
            assert state["model"][2].weight is state["model"][0].weight

    untied = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)).to("lazy")
    print(recordable.restore(untied, f"{folder}/lazy-lazy", at="model").different)
    """
    assert run_code(SETUP + code, tmp_path).strip() == "['2/weight']"
