"""The versions and hardware that a bug report needs. None of it names the machine or its user."""

import platform

import torch

from fedpeel.runs.folder import versions
from fedpeel.text import counted, quantity
from fedpeel.training import gpus, hardware


def facts() -> dict[str, str]:
    machine, found = hardware.this_machine(), gpus.driver()
    maker, instructions = hardware.processor()
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    others = (f"{name} {version}" for name, version in versions().items() if name != "torch")
    return {
        "versions": ", ".join(others),
        "system": f"{platform.system()} {platform.machine()}, {maker} {instructions}, "
        f"{counted(machine.cores, 'core')}, {quantity(machine.memory, 'B')} free",
        "torch": f"{torch.__version__}, built {build}",
        "driver": (found.version or "does not answer") if found else "none",
        "GPU": _gpus(found),
    }


def _gpus(found: gpus.Driver | None) -> str:
    if torch.cuda.is_available():
        each = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return "; ".join(
            f"{gpu.name}, {quantity(gpu.total_memory, 'B')}, capability {gpu.major}.{gpu.minor}"
            for gpu in each
        )
    if cause := gpus.why_unusable():
        return f"FAILED: {cause}"
    if found is None:
        return "none: no NVIDIA driver is installed, so training uses the CPU"
    return "hidden by CUDA_VISIBLE_DEVICES, so training uses the CPU"
