"""What tosa.fbs says, as far as it is read: each table's field numbers, and each enum's names in order."""

from enum import IntEnum

from tensorops.ops.importers.flatbuffer import Names
from tensorops.schemas.dtypes import DType

Graph = IntEnum("Graph", "VERSION REGIONS SOFTWARE_VERSION COMPATIBILITY", start=0)
Compatibility = IntEnum("Compatibility", "MIN_READER_VERSION FEATURES", start=0)
Version = IntEnum("Version", "MAJOR MINOR", start=0)
Region = IntEnum("Region", "NAME BLOCKS", start=0)
Block = IntEnum("Block", "NAME OPERATORS TENSORS INPUTS OUTPUTS SHAPES", start=0)
Operator = IntEnum("Operator", "OP ATTRIBUTE_TYPE ATTRIBUTE INPUTS OUTPUTS LOCATION", start=0)
Tensor = IntEnum(
    "Tensor",
    "NAME SHAPE TYPE DATA VARIABLE IS_UNRANKED VARIABLE_NAME OFFSET SIZE SCALE_TYPE SCALE_DATA BLOCK_SHAPE "
    "SCALE_OFFSET SCALE_SIZE",
    start=0,
)
Shape = IntEnum("Shape", "NAME RANK DATA", start=0)
KNOWN_FEATURES = 0b11
"""Block-scaled tensors and CAST from an unsigned type, which are refused where they are used."""


def _names(words: str) -> Names:
    return Names(enumerate(["UNKNOWN", *words.split()]))


OPS = _names(
    """
    ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D CLAMP ERF SIGMOID
    TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT
    LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL CLZ COS EXP
    FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL REDUCE_ANY
    REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER SCATTER
    RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE
    MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED DIM CONCAT_SHAPE ADD_SHAPE SUB_SHAPE MUL_SHAPE
    SLICE_SHAPE EXP2_SHAPE LOG2_CEIL_SHAPE LOG2_FLOOR_SHAPE MAX_SHAPE MIN_SHAPE MOD_SHAPE DIV_CEIL_SHAPE
    DIV_FLOOR_SHAPE ASSERT_EQUAL_SHAPE CONV2D_BLOCK_SCALED MAX_POOL2D_ADAPTIVE AVG_POOL2D_ADAPTIVE
    RESHAPE_BLOCK_SCALED ROW_GATHER_BLOCK_SCALED ROW_GATHER MATMUL_T ARGMIN
    """
)
"""An operator's attribute table has the operator's own number in the union."""
TYPES = _names(
    """
    BOOL INT4 INT8 INT16 INT32 INT48 FP32 FP16 BF16 SHAPE FP8E4M3 FP8E5M2 FP6E2M3 FP6E3M2 FP4E2M1 FP8UE8M0 INT64
    MXINT8
    """
)
ENUMS = {
    "acc_type": TYPES,
    "mode": _names("NEAREST BILINEAR"),
    "nan_mode": _names("PROPAGATE IGNORE"),
    "rounding_mode": _names("SINGLE_ROUND INEXACT_ROUND DOUBLE_ROUND"),
}
DTYPES = {
    "BOOL": DType.BOOL,
    "INT8": DType.INT8,
    "INT16": DType.INT16,
    "INT32": DType.INT32,
    "INT64": DType.INT64,
    "FP16": DType.FLOAT16,
    "BF16": DType.BFLOAT16,
    "FP32": DType.FLOAT32,
}

ATTRIBUTES = {
    op: fields.split()
    for ops, fields in {
        "ARGMAX REDUCE_MAX REDUCE_MIN": "axis nan_mode",
        "ARITHMETIC_RIGHT_SHIFT": "round",
        "AVG_POOL2D": "kernel stride pad acc_type",
        "CAST": "input_unsigned",
        "CLAMP": "min_val max_val nan_mode",
        "CONCAT REDUCE_ALL REDUCE_ANY REDUCE_PRODUCT REDUCE_SUM REVERSE": "axis",
        "COND_IF": "then_graph else_graph",
        "CONV2D CONV3D DEPTHWISE_CONV2D": "pad stride dilation local_bound acc_type",
        "CUSTOM": "operator_name domain_name",
        "MAX_POOL2D": "kernel stride pad nan_mode",
        "MAXIMUM MINIMUM": "nan_mode",
        "RESCALE": "scale32 rounding_mode per_channel input_unsigned output_unsigned",
        "RESIZE": "mode",
        "TRANSPOSE": "perms",
        "TRANSPOSE_CONV2D": "out_pad stride local_bound acc_type",
        "WHILE_LOOP": "cond_graph body_graph",
    }.items()
    for op in ops.split()
}
"""The fields of each operator's attribute table, in order; the others have none. A name has one type throughout."""
VECTORS = {"kernel", "stride", "pad", "dilation", "out_pad", "perms"}
BYTES = {"min_val", "max_val"}
TEXTS = {"operator_name", "domain_name", "then_graph", "else_graph", "cond_graph", "body_graph"}
