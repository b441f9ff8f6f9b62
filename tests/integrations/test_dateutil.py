"""dateutil's time zones: by themselves, in a datetime, and in pandas."""

import datetime as dt
import sys

import pytest

import recordable
from tests.codecs.likeness import NOTHING_TO_REPORT, copy_of, restored
from tests.processes import run_code

tz = pytest.importorskip("dateutil.tz")
zoneinfo = pytest.importorskip("dateutil.zoneinfo")

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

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


def test_many_times_store_their_zone_once():
    zone = tz.gettz("Europe/Zurich")
    times = [dt.datetime(2024, 1, day, tzinfo=zone) for day in range(1, 30)]
    assert len(recordable.dumps(times)) < 2 * len(recordable.dumps(zone))


@pytest.mark.skipif(sys.platform == "win32", reason="TZ does not set the zone there")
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


def test_pandas_keeps_a_zone_that_has_no_name():
    pd = pytest.importorskip("pandas")
    zone = copy_of(tz.gettz("Europe/Zurich"))
    zone._filename = "/etc/localtime"
    assert copy_of(stamp := pd.Timestamp("2024-07-01", tz=zone)).isoformat() == stamp.isoformat()
