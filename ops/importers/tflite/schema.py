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
Sparsity = IntEnum("Sparsity", "TRAVERSAL_ORDER BLOCK_MAP LEVELS", start=0)
Level = IntEnum("Level", "FORMAT DENSE_SIZE SEGMENTS_TYPE SEGMENTS INDICES_TYPE INDICES", start=0)
Buffer = IntEnum("Buffer", "DATA OFFSET SIZE", start=0)


def _names(enumeration: type) -> Names:
    return Names({number: name for name, number in vars(enumeration).items() if not name.startswith("_")})


OPERATORS, TYPES, OPTION_TABLES = map(_names, (tflite.BuiltinOperator, tflite.TensorType, tflite.BuiltinOptions))
ENUMS = {
    "padding": _names(tflite.Padding),
    "fused_activation_function": _names(tflite.ActivationFunctionType),
    "mode": _names(tflite.MirrorPadMode),
    **dict.fromkeys(["out_type", "output_type"], Names({number: name.lower() for number, name in TYPES.items()})),
}

_SLIDING, _FUSED = "padding stride_w stride_h", "fused_activation_function"
_DILATION = "dilation_w_factor dilation_h_factor"
OPTIONS = {
    operator: (f"{table}Options", fields.split())
    for operators, table, fields in [
        ("ADD", "Add", f"{_FUSED} pot_scale_int16"),
        ("ARG_MAX", "ArgMax", "output_type"),
        ("ARG_MIN", "ArgMin", "output_type"),
        ("AVERAGE_POOL_2D MAX_POOL_2D", "Pool2D", f"{_SLIDING} filter_width filter_height {_FUSED}"),
        ("BATCH_MATMUL", "BatchMatMul", "adj_x adj_y asymmetric_quantize_inputs"),
        ("CALL_ONCE", "CallOnce", "init_subgraph_index"),
        ("CAST", "Cast", "in_data_type out_data_type"),
        ("CONCATENATION", "Concatenation", f"axis {_FUSED}"),
        ("CONV_2D", "Conv2D", f"{_SLIDING} {_FUSED} {_DILATION} quantized_bias_type"),
        ("CUMSUM", "Cumsum", "exclusive reverse"),
        ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", f"{_SLIDING} depth_multiplier {_FUSED} {_DILATION}"),
        ("DEPTH_TO_SPACE", "DepthToSpace", "block_size"),
        ("DIV", "Div", _FUSED),
        (
            "FULLY_CONNECTED",
            "FullyConnected",
            f"{_FUSED} weights_format keep_num_dims asymmetric_quantize_inputs quantized_bias_type quant_spec",
        ),
        ("GATHER", "Gather", "axis batch_dims"),
        ("GELU", "Gelu", "approximate"),
        ("IF", "If", "then_subgraph_index else_subgraph_index"),
        ("L2_NORMALIZATION", "L2Norm", _FUSED),
        ("LEAKY_RELU", "LeakyRelu", "alpha"),
        ("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL", "Reducer", "keep_dims"),
        ("MIRROR_PAD", "MirrorPad", "mode"),
        ("MUL", "Mul", _FUSED),
        ("ONE_HOT", "OneHot", "axis"),
        ("PACK", "Pack", "values_count axis"),
        ("RESHAPE", "Reshape", "new_shape"),
        ("RESIZE_BILINEAR", "ResizeBilinear", "new_height new_width align_corners half_pixel_centers"),
        ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", "align_corners half_pixel_centers"),
        ("SHAPE", "Shape", "out_type"),
        ("SOFTMAX", "Softmax", "beta"),
        ("SPACE_TO_DEPTH", "SpaceToDepth", "block_size"),
        ("SPLIT", "Split", "num_splits"),
        ("SPLIT_V", "SplitV", "num_splits"),
        ("SQUEEZE", "Squeeze", "squeeze_dims"),
        ("STRIDED_SLICE", "StridedSlice", "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset"),
        ("SUB", "Sub", f"{_FUSED} pot_scale_int16"),
        ("SVDF", "SVDF", f"rank {_FUSED} asymmetric_quantize_inputs"),
        ("TRANSPOSE_CONV", "TransposeConv", f"{_SLIDING} {_FUSED} quantized_bias_type"),
        (
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            "UnidirectionalSequenceLSTM",
            f"{_FUSED} cell_clip proj_clip time_major asymmetric_quantize_inputs diagonal_recurrent_tensors",
        ),
        ("UNPACK", "Unpack", "num axis"),
        ("VAR_HANDLE", "VarHandle", "container shared_name"),
        ("WHILE", "While", "cond_subgraph_index body_subgraph_index"),
    ]
    for operator in operators.split()
}
"""Each operator's table of options, and its fields in order. Those of the other operators that we run have none."""
FORMATS = {
    **dict.fromkeys([*ENUMS, "weights_format", "quantized_bias_type", "in_data_type", "out_data_type"], "b"),
    **dict.fromkeys(["pot_scale_int16", "keep_num_dims", "asymmetric_quantize_inputs", "keep_dims", "offset"], "?"),
    **dict.fromkeys(["adj_x", "adj_y", "exclusive", "reverse", "approximate", "align_corners"], "?"),
    **dict.fromkeys(["half_pixel_centers", "time_major", "diagonal_recurrent_tensors"], "?"),
    **dict.fromkeys(["alpha", "beta", "cell_clip", "proj_clip"], "f"),
}
"""As the `struct` module writes them. Any other option that is a number is an int32."""
DEFAULTS = {"dilation_w_factor": 1, "dilation_h_factor": 1, "pot_scale_int16": True}
