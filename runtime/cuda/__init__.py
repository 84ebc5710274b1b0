"""The targets `cuda` and `cuda-sim`: one device and executor over two thin drivers."""

from ..device import Device
from ..launcher import rank_on_this_machine
from .device import CudaDevice


def default_gpu() -> int:
    """The GPU that "cuda" means: the first. Under `mpiexec`, a machine's ranks take one each."""
    from .hardware import count_gpus

    return rank_on_this_machine() % count_gpus()


def open_device(target: str) -> Device:
    """`target` is "cuda-sim" or "cuda:N"."""
    if target == "cuda-sim":
        from .simulator.driver import SimulatedDriver

        return CudaDevice(target, target, SimulatedDriver())
    from .hardware import HardwareDriver

    gpu = int(target.removeprefix("cuda:"))
    return CudaDevice("cuda", "cuda" if gpu == default_gpu() else target, HardwareDriver(gpu))
