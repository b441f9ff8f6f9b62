import math

from tests.cli.commands import (
    cli,
    flip_a_bit,
    go_back,
    make_run,
    manifest_of,
    open_run,
    put,
    save,
    small_state,
)


def test_ls_marks_the_latest_and_the_best_and_plots_the_metric(place):
    make_run(place, [3.0, 1.0, 2.0])
    result = cli("ls", place)
    assert result.line("latest").split()[0] == "30"
    assert result.line("best").split()[0] == "20"
    assert result.out.splitlines()[-1] == "loss  3 ███▁▁▁▅▅▅ 2"


def test_ls_reports_strict_json(place):
    make_run(place, [3.0, math.nan])
    report = cli("ls", place, "--json").json
    assert (report["latest"], report["best"], report["metric"], report["mode"]) == (20, 10, "loss", "min")
    assert [step["metrics"] for step in report["steps"]] == [{"loss": 3.0}, {"loss": "nan"}]
    assert all(step["size"] > 0 and step["created"] for step in report["steps"])


def test_abandoned_steps_are_neither_latest_nor_best(local_place):
    make_run(local_place, [3.0, 0.1, 0.2])
    go_back(local_place, 10, 15, loss=2.0)
    report = cli("ls", local_place, "--json").json
    states = [(step["step"], step["state"]) for step in report["steps"]]
    assert states == [(10, "saved"), (20, "abandoned"), (30, "abandoned"), (15, "saved")]
    assert (report["latest"], report["best"]) == (15, 15)


def test_another_metric_can_decide_what_is_best(local_place):
    with open_run(local_place, metric="loss", mode="min") as run:
        run.save(1, small_state(), metrics={"loss": 1, "accuracy": 0.2})
        run.save(2, small_state(), metrics={"loss": 2, "accuracy": 0.9})
    assert cli("ls", local_place, "--metric", "accuracy", "--mode", "max", "--json").json["best"] == 2
    assert cli("ls", local_place, "--metric", "accuracy", "--json").json["best"] is None
    assert "accuracy, loss" in cli("ls", local_place, "--metric", "acuracy", code=2).err


def test_ls_lists_damaged_and_unfinished_steps_with_the_rest(place):
    make_run(place, [3.0, 1.0, 2.0])
    flip_a_bit(manifest_of(place.location / "step-000020"))
    put(place.location / "step-000040/save-000004-abcd/part", b"x")
    result = cli("ls", place, code=1)
    assert result.line("damaged").split() == ["20", "damaged"]
    assert result.line("unfinished").split() == ["40", "unfinished"]
    assert result.line("latest, best").split()[0] == "30"


def test_ls_of_a_single_checkpoint_points_to_show(local_place):
    save(small_state(), local_place)
    assert "recordable show" in cli("ls", local_place, code=2).err
