"""What one loaded plan keeps alive on the device."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np

from ..backend.interfaces import Buffer, Job, Program, Recording, Resource
from .opened import Context, ResourceT
from .shared_buffer import SharedBufferData


@dataclass(slots=True)
class Traffic:
    """The bytes that a model's current call has moved."""

    up: int = 0
    down: int = 0
    # Some were those of arrays that the caller keeps on the device.
    detoured: bool = False

    def detour(self, up: int = 0, down: int = 0) -> None:
        self.up, self.down, self.detoured = self.up + up, self.down + down, self.detoured or up + down > 0

    def take(self) -> tuple[int, int, bool]:
        """And start again."""
        taken = self.up, self.down, self.detoured
        self.up, self.down, self.detoured = 0, 0, False
        return taken


class Holdings:
    def __init__(self, context: Context, constants: SharedBufferData, traffic: Traffic | None = None) -> None:
        self.traffic = traffic or Traffic()
        self.context = context
        self.constants = constants
        self.programs: dict[str, Program] = {}
        self.arena: list[Buffer] = []
        # Submissions that nobody has collected yet, with their number of downloads.
        self.unfinished: dict[Recording, int] = {}
        self._resources: dict[Resource, None] = {}

    def own(self, resource: ResourceT) -> ResourceT:
        self._resources[resource] = None
        return self.context.track(resource)

    def record(self, job: Job) -> Recording:
        with self.context.guard():
            recording = self.context.device.record(job)
            # Before any call, at which Ctrl-C could come.
            self._resources[recording] = None
            return self.own(recording)

    def disown(self, resource: Resource) -> None:
        """It is forgotten last, so that another call can finish what Ctrl-C has cut short."""
        if resource in self._resources:
            if isinstance(resource, Recording) and resource in self.unfinished:
                with contextlib.suppress(Exception), self.context.guard():
                    resource.collect([np.empty(0, np.uint8)] * self.unfinished.pop(resource))
            self.context.release(resource)
            self._resources.pop(resource, None)

    def release(self) -> None:
        for resource in reversed(list(self._resources)):
            self.disown(resource)
        programs, self.programs = self.programs, {}
        self.context.release_programs(programs)
        self.constants.leave(self)
