"""What schema.fbs says, as far as it is read: each table's field numbers, and each enum's names."""

from enum import IntEnum

import tflite

from tensorops.ops.importers.flatbuffer import Names

Model = IntEnum("Model", "VERSION CODES SUBGRAPHS DESCRIPTION BUFFERS METADATA_BUFFER METADATA SIGNATURES", start=0)
Signature = IntEnum("Signature", "INPUTS OUTPUTS KEY TAG SUBGRAPH", start=0)
TensorMap = IntEnum("TensorMap", "NAME TENSOR", start=0)
Subgraph = IntEnum("Subgraph", "TENSORS INPUTS OUTPUTS OPERATORS", start=0)
Code = IntEnum("Code", "DEPRECATED_BUILTIN CUSTOM VERSION BUILTIN", start=0)

# These are listed in full, since a further field may change what the others mean.
Operator = IntEnum(
    "Operator",
    "CODE INPUTS OUTPUTS OPTIONS_TYPE OPTIONS CUSTOM_OPTIONS CUSTOM_FORMAT MUTATED_INPUTS INTERMEDIATES CUSTOM_OFFSET "
    "CUSTOM_SIZE OPTIONS_2_TYPE OPTIONS_2 DEBUG_METADATA",
    start=0,
)
Tensor = IntEnum(
    "Tensor",
    "SHAPE TYPE BUFFER NAME QUANTIZATION IS_VARIABLE SPARSITY SHAPE_SIGNATURE HAS_RANK VARIANTS EXTERNAL_BUFFER",
    start=0,
)
Quantization = IntEnum("Quantization", "MIN MAX SCALE ZERO_POINT DETAILS_TYPE DETAILS DIMENSION", start=0)
Buffer = IntEnum("Buffer", "DATA OFFSET SIZE", start=0)


def _names(enumeration: type) -> Names:
    return Names({number: name for name, number in vars(enumeration).items() if not name.startswith("_")})


OPERATORS, TYPES, OPTION_TABLES = map(_names, (tflite.BuiltinOperator, tflite.TensorType, tflite.BuiltinOptions))
ENUMS = {"padding": _names(tflite.Padding), "fused_activation_function": _names(tflite.ActivationFunctionType)}

_SLIDING, _FUSED = "padding stride_w stride_h", "fused_activation_function"
_DILATION = "dilation_w_factor dilation_h_factor"
OPTIONS = {
    operator: (f"{table}Options", fields.split())
    for operators, table, fields in [
        ("ADD", "Add", f"{_FUSED} pot_scale_int16"),
        ("AVERAGE_POOL_2D MAX_POOL_2D", "Pool2D", f"{_SLIDING} filter_width filter_height {_FUSED}"),
        ("CAST", "Cast", "in_data_type out_data_type"),
        ("CONCATENATION", "Concatenation", f"axis {_FUSED}"),
        ("CONV_2D", "Conv2D", f"{_SLIDING} {_FUSED} {_DILATION} quantized_bias_type"),
        ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", f"{_SLIDING} depth_multiplier {_FUSED} {_DILATION}"),
        ("DIV", "Div", _FUSED),
        (
            "FULLY_CONNECTED",
            "FullyConnected",
            f"{_FUSED} weights_format keep_num_dims asymmetric_quantize_inputs quantized_bias_type quant_spec",
        ),
        ("MEAN", "Reducer", "keep_dims"),
        ("MUL", "Mul", _FUSED),
        ("RESHAPE", "Reshape", "new_shape"),
        ("SOFTMAX", "Softmax", "beta"),
        ("STRIDED_SLICE", "StridedSlice", "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset"),
        ("SUB", "Sub", f"{_FUSED} pot_scale_int16"),
    ]
    for operator in operators.split()
}
"""Each operator's table of options, and its fields in order. Those of the other operators that we run have none."""
FORMATS = {
    **dict.fromkeys([*ENUMS, "weights_format", "quantized_bias_type", "in_data_type", "out_data_type"], "b"),
    **dict.fromkeys(["pot_scale_int16", "keep_num_dims", "asymmetric_quantize_inputs", "keep_dims", "offset"], "?"),
    "beta": "f",
}
"""As the `struct` module writes them. Any other option that is a number is an int32."""
DEFAULTS = {"dilation_w_factor": 1, "dilation_h_factor": 1, "pot_scale_int16": True}
