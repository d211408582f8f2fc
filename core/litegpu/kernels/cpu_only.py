"""Operators that stay on the CPU by choice, with the reason that the report gives."""

from __future__ import annotations

from ..ops.hash_tables import TABLE_USERS
from ..ops.random import DRAWING
from .toolkit.registry import CPU_ONLY

CPU_ONLY.update(dict.fromkeys(("HASHTABLE", "HASHTABLE_LOOKUP", *TABLE_USERS), "hash tables stay on the CPU"))
CPU_ONLY.update(dict.fromkeys(("STABLEHLO_RNG_BIT_GENERATOR", *DRAWING), "random numbers are drawn on the CPU"))
