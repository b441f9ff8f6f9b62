"""Which device a loaded tensor goes to."""

import functools

import torch

from recordable.engine.codec import Decoder
from recordable.errors import RebuildError
from recordable.settings import Device


def exists(device: torch.device) -> bool:
    if device.type in ("cpu", "meta"):
        return True
    backend = getattr(torch, device.type, None)
    if backend is None:  # A plug-in, such as XLA, which only trying can tell.
        try:
            return torch.empty(0, device=device) is not None
        except (RuntimeError, ImportError):
            return False
    return bool(backend.is_available() and (device.index or 0) < backend.device_count())


@functools.cache
def _chosen_device(chosen: Device) -> str:
    try:
        if exists(device := torch.device(chosen)):
            return str(device)
    except (RuntimeError, TypeError):
        pass
    raise RebuildError(
        f"There is no such device as device={chosen!r} here.", remedy="Pass another, such as 'cpu'."
    )


def device_for(saved: str, decoder: Decoder) -> str:
    """Where something that was saved on a device goes."""
    if decoder.device is not None:
        return _chosen_device(decoder.device)
    if saved == "cpu":
        return saved
    devices = decoder.context.devices
    if saved not in devices:
        devices[saved] = saved if exists(torch.device(saved)) else "cpu"
        if devices[saved] != saved:
            message = f"Tensors saved on {saved} are on the CPU, as there is no such device. Pass `device=`."
            decoder.context.warn_once("device", message)
    return devices[saved]
