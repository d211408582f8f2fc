"""Sizes by family, under the names that each API's drivers give."""

import sys

import pytest

from litegpu.plugin import GpuInfo


def info_of(vendor, name, kind="integrated", **fields):
    return GpuInfo(name=name, vendor=vendor, kind=kind, driver_version="1", **fields).with_family()


@pytest.mark.parametrize(
    ("vendor", "name", "registers", "hoists"),
    [
        ("Advanced Micro Devices, Inc.", "gfx1103", 256, False),
        ("ATI Technologies Inc.", "Radeon RX 580 Series", 256, False),
        ("Intel(R) Corporation", "Intel(R) Iris(R) Xe Graphics", 128, False),
        ("Broadcom", "V3D 7.1.7.0", 64, False),
        ("Qualcomm", "Turnip Adreno (TM) 618", 192, True),
        ("freedreno", "FD660", 192, True),
        ("QUALCOMM", "Adreno (TM) 740", 192, False),
        ("Mesa", "Mali-G610 (Panfrost)", 64, False),
        ("NVIDIA", "NVIDIA H100 80GB HBM3", 0, False),
        ("Someone", "Something", 0, False),
    ],
)
def test_families(vendor, name, registers, hoists):
    info = info_of(vendor, name, max_work_group_size=1024)
    assert (info.thread_registers, info.hoists_loads) == (registers, hoists)
    assert info.max_work_group_size == (256 if hoists else 1024)


def test_what_the_api_says_stands_and_a_processor_has_no_family():
    assert info_of("AMD", "Radeon", unit_registers=98304).unit_registers == 98304
    processor = info_of("Intel(R) Corporation", "AMD EPYC", "software")
    assert processor.thread_registers == processor.max_submission_work == 0


@pytest.mark.parametrize(
    ("system", "display", "vendor", "watched"),
    [
        ("linux", "", "NVIDIA", False),
        ("linux", ":0", "NVIDIA", True),
        ("win32", "", "NVIDIA", True),
        ("linux", "", "AMD", True),
    ],
)
def test_submissions_are_bounded_where_a_busy_gpu_is_reset(monkeypatch, system, display, vendor, watched):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setenv("DISPLAY", display)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    assert bool(info_of(vendor, "card", "discrete").max_submission_work) == watched
