"""Tensors that claim elements, but have no memory for them. Reading or writing there would kill the process."""

import json

from tests.processes import run_code

CHILD = """
    import json, sys, torch, recordable

    def zero():
        leaf = torch.ones(300_000, requires_grad=True)
        return torch.autograd.grad(leaf.sgn().sum(), leaf)[0]

    def resized(size):
        tensor = torch.ones(300_000)
        tensor.untyped_storage().resize_(size)
        return tensor

    def fake():
        with torch._subclasses.FakeTensorMode():
            return torch.ones(300_000)

    def outcome(call):
        try:
            return call()
        except recordable.RecordableError as error:
            return type(error).__name__

    def round_trip(tensor):
        return recordable.loads(recordable.dumps({"w": tensor}))["w"].unique().tolist()

    def restore(tensor):
        recordable.restore({"w": tensor}, sys.argv[1])
        return tensor.unique().tolist()

    def inside(transform, call):
        found = []
        transform(lambda tensor: found.append(outcome(lambda: call(tensor))) or tensor.sum())(torch.ones(300_000))
        return found[0]

    def batched(function):
        return lambda tensor: torch.vmap(function)(tensor[None])

    recordable.save({"w": torch.full([300_000], 2.0)}, sys.argv[1])
    makers = {"zero": zero, "freed": lambda: resized(0), "shrunk": lambda: resized(8), "fake": fake}
    transforms = {"functional": torch.func.functionalize, "grad": torch.func.grad, "batched": batched}
    calls = round_trip, restore
    found = {name: [outcome(lambda: call(make())) for call in calls] for name, make in makers.items()}
    print(json.dumps(found | {name: [inside(each, call) for call in calls] for name, each in transforms.items()}))
"""


def test_each_is_stored_rightly_or_refused_and_none_is_restored_into(tmp_path):
    refused = ["UnsupportedError", "MismatchError"]
    assert json.loads(run_code(CHILD, tmp_path)) == {
        "zero": [[0], "MismatchError"],
        **dict.fromkeys(["freed", "shrunk", "fake", "functional", "grad", "batched"], refused),
    }
