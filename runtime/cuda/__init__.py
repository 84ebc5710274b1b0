"""The targets `cuda` and `cuda-sim`: one device and executor over two thin drivers."""

from ..device import Device
from .device import CudaDevice


def open_device(target: str) -> Device:
    if target == "cuda-sim":
        from .simulator.driver import SimulatedDriver

        return CudaDevice(target, SimulatedDriver())
    from .hardware import HardwareDriver

    return CudaDevice(target, HardwareDriver())
