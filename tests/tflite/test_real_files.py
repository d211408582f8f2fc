"""The reader and the writer on third-party models."""

import accuracy
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from reference import run_litert

from litegpu.tflite import read_model, write_model


def runnable(shared):
    paths = [*shared.glob("cases/*.tflite"), *shared.glob("models/*/*.tflite")]
    assert paths
    return [(path, path.read_bytes()) for path in sorted(paths) if path.parent.name != "refused"]


def check_tensor(tensor, detail, interpreter, subgraph):
    assert (tensor.name, tensor.shape) == (detail["name"], tuple(detail["shape"]))
    assert (tensor.shape_signature or tensor.shape) == tuple(detail["shape_signature"])
    assert tensor.dtype in (detail["dtype"], object)
    theirs = detail["quantization_parameters"]
    if tensor.quant:
        assert tensor.quant.scale.tolist() == theirs["scales"].tolist()
        assert tensor.quant.zero_point.tolist() == theirs["zero_points"].tolist()
        assert tensor.quant.per_tensor or tensor.quant.axis == theirs["quantized_dimension"]
    else:
        assert tensor.dtype.kind == "f" or not theirs["scales"].any()
    if tensor.is_constant and tensor.size and not detail["sparsity_parameters"]:
        assert tensor.data.tobytes() == interpreter.get_tensor(tensor.index, subgraph).tobytes()


def test_reader_sees_what_litert_sees(shared):
    for path, data in runnable(shared):
        model, interpreter = read_model(data), Interpreter(model_content=data)
        main = model.subgraphs[0]
        assert [t.index for t in main.inputs] == [d["index"] for d in interpreter.get_input_details()], path
        assert [t.index for t in main.outputs] == [d["index"] for d in interpreter.get_output_details()], path
        ours = [
            (node.op.removeprefix("CUSTOM:"), [t.index if t else -1 for t in node.inputs + node.outputs])
            for node in main.nodes
        ]
        theirs = [(d["op_name"], [*d["inputs"], *d["outputs"]]) for d in interpreter._get_ops_details()]
        assert ours == theirs, path
        signatures = {
            key: {"inputs": sorted(signature.inputs), "outputs": sorted(signature.outputs)}
            for key, signature in model.signatures.items()
        }
        assert signatures == interpreter.get_signature_list(), path
        for index, graph in enumerate(model.subgraphs):
            for detail in interpreter.get_tensor_details(index):
                # Kernels add tensors of their own.
                if detail["index"] < len(graph.tensors):
                    check_tensor(graph.tensors[detail["index"]], detail, interpreter, index)


def test_rewritten_models_give_the_same_results(shared):
    for path, data in runnable(shared):
        model = read_model(data)
        # Sparse weights are written dense, which checks how they were read.
        main = model.subgraphs[0]
        dense = {node.output: node.input(0) for node in main.nodes if node.op == "DENSIFY"}
        if dense:
            model.subgraphs[0] = main.with_nodes([n for n in main.nodes if n.op != "DENSIFY"], dense)
        inputs = accuracy.sample_inputs(path.stem, data, shared)[0]
        xnnpack = any(node.op.startswith("CUSTOM:") for node in main.nodes)
        got, want = run_litert(write_model(model), inputs, xnnpack), run_litert(data, inputs, xnnpack)
        for one, wanted in zip(got, want, strict=True):
            np.testing.assert_array_equal(one, wanted, err_msg=path.name)


def test_unknown_operators_are_no_reader_error(shared):
    paths = list(shared.glob("models/refused/*.tflite"))
    assert paths
    for path in paths:
        assert any(node.op.startswith("CUSTOM:") for node in read_model(path.read_bytes()).subgraphs[0].walk())
