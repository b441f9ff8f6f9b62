"""dateutil's time zones."""

import datetime as dt

from dateutil import tz, zoneinfo


def build(shift):
    tokyo = zoneinfo.get_zonefile_instance().get("Asia/Tokyo")
    zones = [tz.tzutc(), tz.tzoffset("A", 3600 * shift), tz.tzstr("EST5EDT"), tokyo, tz.tzlocal()]
    return {"zone": tokyo, "times": [dt.datetime.fromtimestamp(1719792000 + shift, each) for each in zones]}


def facts(state):
    times = [[repr(each.tzinfo), each.isoformat(), each.timestamp()] for each in state["times"]]
    return [times, state["zone"] is state["times"][3].tzinfo]
