"""Resolves `args.name` and `args.name.Selector<T>(...)`, turning a kernel into a shader."""

from __future__ import annotations

import math
import re
from collections import defaultdict

import numpy as np

from ..backend.shader import Binding, Shader, words_in
from ..descriptors import GPUObjectDescriptor, SelectorError
from .functions import functions_for
from .kernel import Kernel
from .tokens import rewrite_calls

_SELECTOR = re.compile(r"args(?<!\wargs)\.(\w+)\.(\w+)(?:<([\w\s,]*)>)?\(")
_SCALAR = re.compile(r"args(?<!\wargs)\.(\w+)")
_RESOURCE = re.compile(r"@(\w+)")
_COMMENT = re.compile(r"//.*")


def literal(value: int | float | np.generic) -> str:
    """A number in the kernel language, exact as an int32 or float32."""
    if not isinstance(value, float | np.floating):
        number = int(value)
        return "(-2147483647 - 1)" if number == -(2**31) else f"({number})" if number < 0 else str(number)
    with np.errstate(over="ignore"):
        single = np.float32(value)
    # Compilers disagree on literals at the ends of the range.
    if single != 0 and not (math.isfinite(single) and 1e-37 < abs(float(single)) < 1e38):
        return f"intBitsToFloat({literal(single.view(np.int32))})"
    text = f"{float(single):.9g}"
    text += "f" if "." in text or "e" in text else ".0f"
    return f"({text})" if text.startswith("-") else text


def selectors_used(code: str) -> dict[str, set[str]]:
    used = defaultdict(set)
    for name, selector, _ in _SELECTOR.findall(code):
        used[name].add(selector)
    return used


def grid(groups: int, limit: int) -> tuple[int, int]:
    """`groups` work groups as two axes, neither above `limit`, with few to spare."""
    rows = -(-groups // limit)
    return -(-groups // rows), rows


def resolve(kernel: Kernel, max_work_groups: int) -> tuple[Shader, list[GPUObjectDescriptor]]:
    """The kernel's shader, and the descriptor behind each of its bindings."""
    code = _COMMENT.sub("", kernel.code)
    used = selectors_used(code)
    objects = {
        name: arg.for_selectors(used[name])
        for name, arg in kernel.args.items()
        if isinstance(arg, GPUObjectDescriptor) and name in used
    }

    def select(call: re.Match[str], args: list[str]) -> str:
        name, selector, templates = call.groups("")
        if name not in objects:
            raise SelectorError(f"kernel {kernel.name} has no object named {name}")
        scalars = objects[name].scalars()
        text = objects[name].perform_selector(selector, args, templates.replace(",", " ").split())
        return _RESOURCE.sub(lambda m: literal(scalars[m[1]]) if m[1] in scalars else f"{name}_{m[1]}", text)

    def scalar(match: re.Match[str]) -> str:
        value = kernel.args.get(match[1])
        if value is None or isinstance(value, GPUObjectDescriptor):
            raise SelectorError(f"kernel {kernel.name} has no number named {match[1]}")
        return literal(value)

    body = _SCALAR.sub(scalar, rewrite_calls(code, _SELECTOR, select))
    body = _with_group_id(_indented(body), kernel.groups, max_work_groups)

    # Drivers drop resources that the code never touches, so those are not declared either.
    named, bindings, descriptors = words_in(body), [], []
    for name, descriptor in objects.items():
        resources = descriptor.get_gpu_resources()
        for local, resource in [*resources.buffers.items(), *resources.images2d.items()]:
            if f"{name}_{local}" in named:
                bindings.append(Binding(f"{name}_{local}", resource))  # type: ignore[arg-type]
                descriptors.append(descriptor)
    return Shader(tuple(bindings), kernel.shared, functions_for(named), body, kernel.threads), descriptors


def _indented(code: str) -> str:
    """Templates nest at any depth, so the layout is made anew from the braces."""
    lines, depth = [], 0
    for line in filter(None, map(str.strip, code.splitlines())):
        lines.append("  " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines)


def _with_group_id(body: str, groups: int, limit: int) -> str:
    columns, rows = grid(groups, limit)
    if rows == 1:
        return f"int GROUP_ID = GROUP_X;\n{body}"
    return f"int GROUP_ID = GROUP_Y * {columns} + GROUP_X;\nif (GROUP_ID < {groups}) {{\n{body}\n}}"
