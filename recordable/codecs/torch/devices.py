"""Which device a loaded tensor goes to."""

import functools
from typing import Any

import torch

from recordable.codecs.torch.memory import storage_bytes
from recordable.engine import nested_calls
from recordable.engine.codec import Decoder
from recordable.errors import RebuildError
from recordable.format.records import Tagged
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


def device_for(saved: str, decoder: Decoder, node: Tagged | None = None) -> str:
    """Where something that was saved on a device goes."""
    if decoder.device is not None:
        return _chosen_device(decoder.device)
    if placement := decoder.context.placement:
        followed = None if node is None else placement.followed(saved, node)
        return _placed(followed or placement.in_use(saved))
    if saved == "cpu" or _is_here(saved):
        return saved
    message = f"Tensors saved on {saved} are on the CPU, as there is no such device. Pass `device=`."
    decoder.context.warn_once("device", message)
    return "cpu"


def device_for_tensor(node: Tagged, decoder: Decoder) -> str:
    device = device_for(node.get("device", "cpu"), decoder, node)
    if device == "cpu" or node.get("dtype") not in ("float64", "complex128") or _has_doubles(device):
        return device
    decoder.context.warn_once("float64", f"Tensors of float64 are on the CPU, as {device} has no such dtype.")
    return "cpu"


@functools.cache
def _has_doubles(device: str) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device="cpu").to(device)
    except TypeError:  # As on MPS.
        return False
    return True


@functools.cache
def _is_here(device: str) -> bool:
    return exists(torch.device(device))


def _placed(device: Device) -> str:
    """The target may name a device that this machine lacks."""
    return "cpu" if isinstance(device, str) and not _is_here(device) else _chosen_device(device)


def _place_storage(storage: Any, saved: str) -> torch.UntypedStorage | None:
    """Keep a `torch.load` in an object's own `load` to the devices of the target. None leaves it to torch."""
    outer = nested_calls.loading.get()
    if not (outer and (placement := outer.context.placement)):
        return None
    device = _placed(placement.in_use(saved))
    return None if device == saved else storage_bytes(storage).to(device).untyped_storage()


# Its priority has to be below those of torch's own, and unlike any other.
torch.serialization.register_package(-id(_place_storage), lambda storage: None, _place_storage)
