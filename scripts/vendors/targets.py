"""How to start Python on each driver that drivers.sh sets up."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
DRIVERS = Path(os.environ.get("LITEGPU_VENDORS") or ROOT / "build" / "vendors").resolve()
_AMD64, _ARM64 = DRIVERS / "amd64", DRIVERS / "arm64"
_AMD64_LIB, _ARM64_LIB = _AMD64 / "usr/lib/x86_64-linux-gnu", _ARM64 / "usr/lib/aarch64-linux-gnu"


class Target(NamedTuple):
    # "compile" where the driver has no GPU to run on, "conform" where it executes, or "windows".
    job: str
    backend: str
    # Functions of drivers.sh.
    needs: tuple[str, ...]
    python: tuple[object, ...]
    environment: dict[str, object]
    emulated: bool = False


def _mesa(root: Path, libraries: Path, vulkan: str) -> dict[str, object]:
    return {
        "VK_ICD_FILENAMES": root / f"usr/share/vulkan/icd.d/{vulkan}_icd.json",
        "__EGL_VENDOR_LIBRARY_DIRS": root / "usr/share/glvnd/egl_vendor.d",
        "LIBGL_DRIVERS_PATH": libraries / "dri",
    }


def _on_amd64(*options: object) -> tuple[object, ...]:
    """This Python, on Debian 13's C library."""
    return _AMD64_LIB / "ld-linux-x86-64.so.2", "--library-path", _AMD64_LIB, *options, sys.executable


def _pc(shim: str, vulkan: str, *needs: str, **chip: str) -> Target:
    python = _on_amd64("--preload", _AMD64_LIB / f"lib{shim}_noop_drm_shim.so")
    return Target("compile", "vk", ("mesa_amd64", *needs), python, {**_mesa(_AMD64, _AMD64_LIB, vulkan), **chip})


def _board(shim: str, vulkan: str, *first: str, **chip: str) -> Target:
    preload = ":".join(str(_ARM64_LIB / name) for name in (*first, f"lib{shim}_noop_drm_shim.so"))
    emulator = ("qemu-aarch64-static", "-cpu", "cortex-a76", "-L", _ARM64, "-E", f"LD_LIBRARY_PATH={_ARM64_LIB}")
    python = (*emulator, "-E", f"LD_PRELOAD={preload}", _ARM64 / "usr/bin/python3")
    environment = {**_mesa(_ARM64, _ARM64_LIB, vulkan), "PYTHONPATH": DRIVERS / "arm64-site", **chip}
    return Target("compile", "vk" if vulkan else "gl", ("mesa_arm64", "litegpu_arm64"), python, environment, True)


TARGETS = {
    "amd-navi31": _pc("amdgpu", "radeon", AMDGPU_GPU_ID="navi31"),
    "amd-renoir": _pc("amdgpu", "radeon", AMDGPU_GPU_ID="renoir"),
    "intel-xe": _pc("intel", "intel", "intel_shim", INTEL_STUB_GPU_PLATFORM="tgl"),
    "intel-arc": _pc("intel", "intel", "intel_shim", INTEL_STUB_GPU_PLATFORM="dg2"),
    "pi5": _board("v3d", "broadcom", "libv3d_71.so"),
    "adreno-618": _board("freedreno", "freedreno", FD_GPU_ID="618"),
    "mali-g610": _board("panfrost", "", PAN_GPU_ID="a867", BIFROST_MESA_DEBUG="shaderdb"),
    "swiftshader": Target(
        "conform",
        "vk",
        ("mesa_amd64", "swiftshader"),
        _on_amd64(),
        {"VK_ICD_FILENAMES": _AMD64 / "usr/lib/chromium/vk_swiftshader_icd.json"},
    ),
    "rusticl": Target(
        "conform",
        "cl",
        ("mesa_amd64", "rusticl"),
        _on_amd64(),
        {"OCL_ICD_VENDORS": _AMD64 / "etc/OpenCL/vendors/rusticl.icd", "RUSTICL_ENABLE": "llvmpipe"},
    ),
    "intel-opencl": Target(
        "conform",
        "cl",
        ("intel_opencl",),
        (sys.executable,),
        {
            "OCL_ICD_VENDORS": DRIVERS / "intel-opencl/etc/OpenCL/vendors",
            "LD_LIBRARY_PATH": DRIVERS / "intel-opencl/lib",
        },
    ),
    "windows": Target(
        "windows",
        "",
        ("windows", "litegpu_windows"),
        ("xvfb-run", "-a", "wine", DRIVERS / "windows/python.exe"),
        {"WINEPREFIX": DRIVERS / "wine", "WINEDEBUG": "-all", "PYTHONPATH": ""},
    ),
}
QUICK = ("amd-navi31", "amd-renoir", "swiftshader", "rusticl")
