"""Derives litegpu's table of schema facts from LiteRT's generated bindings.

Run this file to bring core/litegpu/tflite/schema.json up to the installed LiteRT.
"""

import inspect
import json
import re
from pathlib import Path

from ai_edge_litert import schema_py_generated as generated

CODES = {
    "Bool": "?",
    "Int8": "b",
    "Uint8": "B",
    "Uint16": "H",
    "Int32": "i",
    "Uint32": "I",
    "Int64": "q",
    "Uint64": "Q",
    "Float32": "f",
}
# The bindings do not say which fields are enums or unions.
ENUM_FIELDS = {
    "ActivationFunctionType": "fused_activation_function",
    "CombinerType": "combiner",
    "CustomOptionsFormat": "custom_options_format composite_attributes_format",
    "DimensionType": "format",
    "FullyConnectedOptionsWeightsFormat": "weights_format",
    "LSHProjectionType": "LSHProjectionOptions.type",
    "LSTMKernelType": "kernel_type",
    "MirrorPadMode": "mode",
    "Padding": "padding",
    "ReduceWindowFunction": "reduce_function",
    "RngAlgorithm": "algorithm",
    "StablehloComparisonDirection": "comparison_direction",
    "StablehloComparisonType": "compare_type",
    "TensorType": "type quantized_bias_type in_data_type out_data_type output_type out_type idx_out_type "
    "key_dtype value_dtype",
}
UNION_FIELDS = {
    "BuiltinOptions": "builtin_options",
    "BuiltinOptions2": "builtin_options_2",
    "QuantizationDetails": "details",
    "SparseIndexVector": "array_segments array_indices",
}
SOURCE = inspect.getsource(generated)


def members(name):
    values = {v: k for k, v in vars(getattr(generated, name)).items() if not k.startswith("_")}
    return [values[code] for code in range(len(values))]


def lookup(groups, table, field):
    for key in (f"{table}.{field}", field):
        for name, keys in groups.items():
            if key in keys.split():
                return name
    return None


def offset_kind(table, field, accessor):
    if "Union(" in accessor:
        return f"union {lookup(UNION_FIELDS, table, field)}"
    if "String(" in accessor:
        return "string"
    if target := re.search(r"obj = (\w+)\(\)", accessor):
        return f"{'tables' if 'Vector(' in accessor else 'table'} {target[1]}"
    element = re.search(r"Get.flatbuffers.number_types.(\w+)Flags", accessor)[1]
    return f"vector {CODES[element]}"


def fields(table):
    body = re.search(rf"^class {table}\(object\):.*?^def {table}End", SOURCE, re.S | re.M)[0]
    adders = rf"def {table}Add(\w+)\(builder, \w+\):\s+builder.Prepend(\w+)Slot\((\d+), .*, (\S+)\)"
    found = {}
    for camel, scalar, slot, default in re.findall(adders, body):
        name = re.sub(r"(?<=.)(?=[A-Z])|(?<=Options)(?=2)", "_", camel).lower()
        if scalar not in CODES:
            accessor = re.search(rf"def {camel}\(self.*?\n\n", body, re.S)[0]
            found[name] = [int(slot), offset_kind(table, name, accessor), None]
            if found[name][1].startswith("union"):
                del found[f"{name}_type"]
        elif enum := lookup(ENUM_FIELDS, table, name):
            found[name] = [int(slot), f"enum {CODES[scalar]} {enum}", members(enum)[int(default)]]
        else:
            value = bool(int(default)) if scalar == "Bool" else json.loads(default)
            found[name] = [int(slot), f"scalar {CODES[scalar]}", value]
    return found


def derive():
    enums = ["BuiltinOperator", *UNION_FIELDS, *ENUM_FIELDS]
    tables = re.findall(r"^def (\w+)End\(builder\)", SOURCE, re.M)
    return {
        "enums": {name: members(name) for name in sorted(enums)},
        "tables": {name: fields(name) for name in sorted(tables)},
    }


if __name__ == "__main__":
    sections = []
    for section, entries in derive().items():
        lines = ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in entries.items())
        sections.append(f' "{section}": {{\n{lines}\n }}')
    path = Path(__file__).parents[2] / "core/litegpu/tflite/schema.json"
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")
