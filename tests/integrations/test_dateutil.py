"""dateutil's time zones: by themselves, in a datetime, and in pandas."""

import datetime as dt
import sys
import warnings

import pytest

import recordable
from recordable.engine.registry import codec_for
from tests.codecs.likeness import NOTHING_TO_REPORT, copy_of, restored
from tests.processes import run_code

tz = pytest.importorskip("dateutil.tz")
zoneinfo = pytest.importorskip("dateutil.zoneinfo")

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
needs_tz = pytest.mark.skipif(sys.platform == "win32", reason="TZ does not set the zone there")

ZONES = {
    "local": tz.tzlocal,
    "UTC": tz.tzutc,
    "an offset": lambda: tz.tzoffset("IST", 19800),
    "named": lambda: tz.gettz("Europe/Zurich"),
    "bundled": lambda: zoneinfo.get_zonefile_instance().get("Asia/Tokyo"),
    "a string": lambda: tz.tzstr("EST5EDT"),
    "a range": lambda: tz.tzrange("EST", -18000, "EDT"),
}


@pytest.mark.parametrize("name", ZONES)
def test_a_zone_loads_with_default_trust(name, tmp_path):
    times = [dt.datetime(2024, month, 27, 2, 30, fold=1, tzinfo=ZONES[name]()) for month in (1, 7, 10)]
    recordable.save({"zone": ZONES[name](), "times": times}, tmp_path)
    loaded = recordable.load(tmp_path)
    assert loaded["zone"] == ZONES[name]()
    assert [f"{each} {each:%Z}" for each in loaded["times"]] == [f"{each} {each:%Z}" for each in times]
    assert recordable.load(tmp_path, plain=True)["times"][0][0].startswith("2024-01-27T02:30")
    assert recordable.restore({"zone": ZONES[name](), "times": times}, tmp_path) == NOTHING_TO_REPORT


def test_a_restore_does_not_change_the_zone_that_dateutil_hands_to_everyone(tmp_path):
    live = {"zone": (shared := tz.tzoffset("A", 3600))}
    assert restored(live, {"zone": tz.tzoffset("B", 7200)}, tmp_path).replaced == ["zone"]
    assert (shared.tzname(None), live["zone"].tzname(None)) == ("A", "B")


class Job:
    def __init__(self, zone):
        self.zone = zone

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("name", [name for name in ZONES if name != "bundled"])
def test_a_zone_that_release_1_0_stored_as_an_object_is_compared_and_left_alone(name, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(
            "recordable.engine.encoder.codec_for",
            lambda cls: codec_for(object if issubclass(cls, dt.tzinfo) else cls),
        )
        recordable.save(Job(ZONES[name]()), tmp_path)
    assert recordable.restore(Job(ZONES[name]()), tmp_path) == NOTHING_TO_REPORT
    with pytest.warns(UserWarning, match="not as they were saved: zone"):
        recordable.restore(job := Job(shared := tz.gettz("Asia/Tokyo")), tmp_path)
    assert job.zone is shared and dt.datetime(2024, 1, 1, tzinfo=shared).tzname() == "JST"


def test_many_times_store_their_zone_once():
    zone = tz.gettz("Europe/Zurich")
    times = [dt.datetime(2024, 1, day, tzinfo=zone) for day in range(1, 30)]
    assert len(recordable.dumps(times)) < 2 * len(recordable.dumps(zone))


@needs_tz
@pytest.mark.parametrize("there", ["Europe/Zurich", "UTC", "America/New_York"])
def test_a_local_time_is_the_same_moment_in_another_zone(there, tmp_path):
    pytest.importorskip("pandas")
    start = """
        import datetime as dt, sys, pandas as pd, recordable
        from dateutil.tz import tzlocal

        moments = [1704067200, 1719792000, 1729989000, 1729992600]  # The clocks show the last two alike.
        times = [dt.datetime.fromtimestamp(each, tzlocal()) for each in moments]
        index = pd.to_datetime(moments, unit="s", utc=True).tz_convert(tzlocal())
        state = {"times": times, "stamp": index[1], "frame": pd.DataFrame({"at": index}, index=index)}
    """
    run_code(start + "    recordable.save(state, sys.argv[1])", tmp_path, TZ="Europe/Zurich")
    check = """
        loaded = recordable.load(sys.argv[1])
        assert repr(loaded["times"]) == repr(times), loaded["times"]
        assert repr(loaded["stamp"]) == repr(state["stamp"])
        pd.testing.assert_frame_equal(loaded["frame"], state["frame"])
    """
    run_code(start + check, tmp_path, TZ=there)


@needs_tz
@pytest.mark.parametrize(
    ("there", "freqs"), [("Europe/Zurich", ["D", "MS", "h"]), ("UTC", [None, None, "h"])]
)
def test_a_local_index_keeps_its_frequency_where_that_still_fits(there, freqs, tmp_path):
    pytest.importorskip("pandas")
    save = """
        import sys, pandas as pd, recordable
        from dateutil.tz import tzlocal

        indexes = [pd.date_range("2020-02-01", "2020-05-01", freq=each, tz=tzlocal()) for each in ("D", "MS", "h")]
        recordable.save([pd.DataFrame({"moment": each.asi8}, index=each) for each in indexes], sys.argv[1])
    """
    run_code(save, tmp_path, TZ="Europe/Zurich")
    check = f"""
        import sys, recordable

        frames = recordable.load(sys.argv[1])
        assert [each.index.freqstr for each in frames] == {freqs}
        assert all((each.index.asi8 == each["moment"]).all() for each in frames)
    """
    run_code(check, tmp_path, TZ=there)


@needs_tz
@pytest.mark.parametrize(
    ("limit", "here", "there"),
    [
        ("min", "America/New_York", "America/New_York"),
        ("min", "UTC", "America/New_York"),
        ("min", "Asia/Tokyo", "UTC"),
        ("max", "America/New_York", "America/New_York"),
        ("max", "America/New_York", "UTC"),
        ("max", "UTC", "Europe/Zurich"),
    ],
)
def test_the_first_and_the_last_local_time_load_in_any_zone(limit, here, there, tmp_path):
    start = f"""
        import datetime as dt, sys, recordable
        from dateutil.tz import tzlocal

        time = dt.datetime.{limit}.replace(tzinfo=tzlocal())
    """
    run_code(start + "    recordable.save(time, sys.argv[1])", tmp_path, TZ=here)
    run_code(start + "    assert repr(recordable.load(sys.argv[1])) == repr(time)", tmp_path, TZ=there)


def test_pandas_keeps_a_zone_that_has_no_name():
    pd = pytest.importorskip("pandas")
    zone = copy_of(tz.gettz("Europe/Zurich"))
    zone._filename = "/etc/localtime"
    assert copy_of(stamp := pd.Timestamp("2024-07-01", tz=zone)).isoformat() == stamp.isoformat()
