"""Keeps the state of hash tables and random generators in variables, which a reset or a failed call then undoes.

y = RANDOM_UNIFORM(shape)      becomes      s = READ_VARIABLE; y, t = RANDOM_UNIFORM(shape, s); ASSIGN_VARIABLE(t)

No device holds their types, so they stay on the host.
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node, Tensor
from ...ops.hash_tables import TABLE_USERS
from ...ops.random import DRAWING, first_state


def thread_host_state(graph: Graph) -> Graph:
    nodes = []
    for node in graph.nodes:
        if node.op in DRAWING:
            key = "generator" + "".join(f":{origin.subgraph}.{origin.position}" for origin in node.origins)
            read, assign = _access(key, first_state(node))
            nodes += [read, node.like(inputs=node.inputs + read.outputs, outputs=node.outputs + assign.inputs), assign]
        elif node.op in TABLE_USERS:
            read, assign = _access(node.attrs["table"], np.array(None, object))
            user = node.like(inputs=read.outputs + node.inputs)
            imports = node.op == "HASHTABLE_IMPORT"
            nodes += [read, user.like(outputs=assign.inputs), assign] if imports else [read, user]
        else:
            nodes.append(node)
    return graph.with_nodes(nodes)


def _access(key: str, initial: np.ndarray) -> tuple[Node, Node]:
    before, after = (Tensor(key, initial.shape, initial.dtype) for _ in range(2))
    read = Node("READ_VARIABLE", [], [before], {"variable": key, "initial": initial})
    return read, Node("ASSIGN_VARIABLE", [after], [], {"variable": key})
