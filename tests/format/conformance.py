"""What `test_conformance.py` asks of one case. As a program: `python -m tests.format.conformance NAME FOLDER`."""

import sys
from contextlib import chdir
from pathlib import Path

import recordable
from recordable.format.tags import SHARDED
from tests.cli.commands import cli
from tests.codecs.likeness import assert_same
from tests.format import goldens, reader

NEVER_THE_SAME = {
    # Each group has its own rate, and torch's `load_state_dict` leaves the defaults too.
    "experiment": ["optimizer/defaults"],
    "modules": ["optimizer/defaults"],
    # Hooks are numbered by the process.
    "transformers": ["model/wte/_forward_hooks", "model/_require_grads_hooks"],
    # These files hold the time, generated names or addresses. `facts` compares what is in them.
    "keras": ["model/state/file", "optimizer/config/config/name"],
    "sklearn": ["stock/data", "with_own_code/steps/1/1/data"],
}
"""What `diff` finds between a checkpoint and the saved result of restoring it, although no result depends on it."""


def check(name, scratch):
    case = goldens.case(name)
    options = getattr(case, "load_options", dict)()

    def saved(state, folder):
        recordable.save(state, folder, **getattr(case, "SAVE_OPTIONS", {}))
        return Path(folder)

    with chdir(scratch):
        folder, other = saved(case.build(0), "first"), saved(case.build(1), "other")
        expected = case.facts(case.build(0))
        # Only several ranks write a sharded tensor.
        assert _tags(goldens.checkpoints_of(name, "golden")) - _tags([reader.open_folder(folder)]) <= set(
            SHARDED
        )

        assert_same(expected, case.facts(recordable.load(folder, **options)))

        target = case.build(1)
        report = recordable.restore(target, folder, allow_pickle=options.get("allow_pickle"))
        assert (report.missing, report.unexpected) == ([], [])
        restored = saved(target, "restored")
        assert_same(expected, case.facts(target))

        shown = cli("show", folder, "--tensors", "--json").json
        assert shown["classes"] == recordable.inspect(folder).classes and shown["tree"]
        assert str(recordable.inspect(folder)).split()[0] in cli("show", folder).out

        assert _differences(folder, folder) == [] != _differences(folder, other)
        # The accounting rule, seen from outside: what still differs after a restore is in its report.
        excused = tuple(f"{path}/" for path in (*report.different, *NEVER_THE_SAME.get(name, ())))
        unreported = [path for path in _differences(folder, restored) if not f"{path}/".startswith(excused)]
        assert not unreported, unreported


def _tags(checkpoints):
    return {tag for each in checkpoints for _, tags in goldens.records_of(each) for tag in tags} - {
        "record",
        "ref",
    }


def _differences(first, second):
    return [
        "/".join(each["path"]) for each in cli("diff", first, second, "--json", code=None).json["differences"]
    ]


if __name__ == "__main__":
    if sys.argv[1] == "keras":
        goldens.keep_keras_on_torch()
    check(*sys.argv[1:])
    print("conforms")
