"""Turns a graph into a Plan, without touching a driver: partition, lower, fuse, schedule, place."""

from .compile import Settings, compile_graph, refusals
from .plan import Plan

__all__ = ["Plan", "Settings", "compile_graph", "refusals"]
