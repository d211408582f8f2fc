"""The base of every kernel argument that lives in device memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set

import numpy as np

from ..errors import Error
from ..graph import Constant
from .resources import LONG, Access, GPUResources


class SelectorError(Error):
    """A kernel calls a selector that its argument lacks, or calls it wrongly."""


class GPUObjectDescriptor(ABC):
    """Checks calls like `args.bias.Read(i)` and reduces them to primitive accesses.

    The result is kernel language in which `@name` stands for one of the descriptor's resources, and
    READ_BUFFER, WRITE_BUFFER, READ_IMAGE and BUFFER_POINTER are left for the dialect to write.
    """

    access: Access = Access.READ
    # Constant contents, until `release`.
    value: Constant | None = None

    @property
    def data(self) -> np.ndarray | None:
        return None if self.value is None else self.value.array()

    @abstractmethod
    def get_gpu_resources(self) -> GPUResources: ...

    @abstractmethod
    def perform_selector(self, selector: str, args: Sequence[str], template_args: Sequence[str] = ()) -> str: ...

    def scalars(self) -> dict[str, int | float]:
        """The values of the declared ints and floats, which are baked into the source."""
        return {}

    def for_selectors(self, selectors: Set[str]) -> GPUObjectDescriptor:
        """The form of this descriptor that best serves a kernel which calls just `selectors`."""
        return self

    def release(self) -> None:
        """Drops the host copy."""
        self.value = None

    def _check(self, selector: str, args: Sequence[str], counts: Mapping[str, Sequence[int]]) -> None:
        """`counts` has each selector, and how many arguments it may take."""
        name, access = type(self).__name__, Access.WRITE if selector.startswith("Write") else Access.READ
        if selector not in counts:
            raise SelectorError(f"{name} has no selector {selector}")
        if len(args) not in counts[selector]:
            wanted = " or ".join(map(str, sorted(set(counts[selector]))))
            raise SelectorError(f"{name}.{selector} takes {wanted} argument(s), not {len(args)}")
        if selector.startswith(("Read", "Write")) and access not in self.access:
            raise SelectorError(f"{name}.{selector} needs {access.name} access")


def convert(value: str, have: str, template_args: Sequence[str], lanes: int) -> str:
    """`value` as the type that a call such as `Read<float>` asks for."""
    if not template_args:
        return value
    if len(template_args) != 1 or template_args[0] not in ("float", "int", "uint", LONG):
        raise SelectorError(f"<{', '.join(template_args)}> is not one of <float>, <int> and <uint>")
    want = template_args[0]
    if want == have:
        return value
    if want == LONG:
        return f"long_of({value})"
    if have == LONG:
        return f"long_to_float({value})" if want == "float" else f"{want}(long_to_int({value}))"
    if lanes == 1:
        return f"{want}({value})"
    return f"{vector_of(want)}({', '.join(f'{want}({value}.{lane})' for lane in 'xyzw')})"


def vector_of(scalar: str, lanes: int = 4) -> str:
    return scalar if lanes == 1 else {"float": "vec4", "int": "ivec4", "uint": "uvec4"}[scalar]
