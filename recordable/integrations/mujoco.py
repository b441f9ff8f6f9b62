"""MuJoCo's model and data, in its own binary form.

The positions and velocities would not do. An environment also reads what the last step has left, such as the
places of bodies and their contacts, and it may change the model's masses or friction at each reset.
"""

from __future__ import annotations

import copy
from typing import Any

import mujoco
import numpy as np

from recordable.engine.registry import route
from recordable.integrations._simulators import SimulatorCodec
from recordable.trust.allowlist import allow

__all__: list[str] = []


class ModelCodec(SimulatorCodec):
    types = (mujoco.MjModel,)

    def fits(self, live: Any, loaded: Any) -> bool:
        return all(
            np.shape(value) == np.shape(getattr(loaded, name)) for name, value in _fields(live).items()
        )

    def refill(self, live: Any, loaded: Any) -> None:
        _copy_arrays(live, loaded)
        for part in ("opt", "stat"):
            for name, value in _fields(getattr(loaded, part)).items():
                setattr(getattr(live, part), name, value)


class DataCodec(SimulatorCodec):
    types = (mujoco.MjData,)

    def stored_state(self, obj: Any, state: Any) -> Any:
        """Without the profiler's times, which would make any two saves differ."""
        timeless = copy.copy(obj)
        timeless.timer.duration[:] = 0
        return timeless.__getstate__()

    def fits(self, live: Any, loaded: Any) -> bool:
        is_same_memory = (live.nbuffer, live.narena) == (loaded.nbuffer, loaded.narena)
        return is_same_memory and ModelCodec().fits(live.model, loaded.model)

    def refill(self, live: Any, loaded: Any) -> None:
        if hasattr(mujoco, "mj_copyData"):
            mujoco.mj_copyData(live, live.model, loaded)
        else:  # Older releases cannot set the contacts and constraints. The next step finds them again.
            _copy_arrays(live, loaded)
            live.time = loaded.time


def _copy_arrays(live: object, loaded: object) -> None:
    for name, array in _fields(live).items():
        is_settable = isinstance(array, np.ndarray) and array.flags.writeable
        holds_pointers = name == "plugin_data"
        if is_settable and not holds_pointers and array.shape == np.shape(values := getattr(loaded, name)):
            np.copyto(array, values)


def _fields(struct: object) -> dict[str, Any]:
    public = {name: getattr(struct, name) for name in dir(struct) if not name.startswith("_")}
    return {name: value for name, value in public.items() if isinstance(value, np.ndarray | int | float)}


route(ModelCodec())
route(DataCodec())

allow("mujoco", r"_structs\.Mj(Model|Data)")
