"""The table of equivalent ops. A family is one operation, and a form is one dialect's op for it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorops.ops import catalogue
from tensorops.ops.comparing import meanings
from tensorops.ops.comparing.departures import TracedCall
from tensorops.ops.comparing.meanings import Meaning, always, by_kind, float_to_integer, for_floats, for_integers
from tensorops.ops.op import Op, Operand
from tensorops.schemas.comparing import ComparableOp
from tensorops.schemas.errors import UnknownOp


class Form(NamedTuple):
    """One dialect's op in a family."""

    op: Op
    meaning: Meaning | None
    names: Mapping[str, str]
    """Maps the family's attr names to this op's, which may take some as operands."""
    preset: Mapping[str, Any]
    """Default attrs that make it this family's operation, such as BitShift's direction."""
    is_in_place: bool

    @property
    def tensors(self) -> list[Operand]:
        return [operand for operand in self.op.operands if operand.name not in self.names.values()]

    def own_name(self, attr: str) -> str | None:
        name = self.names.get(attr, attr)
        return name if attr in self.names or name in self.op.attr_names else None


class Family(NamedTuple):
    name: str
    forms: Sequence[Form]
    default_meaning: str = "follows its own definition"
    """What a form does, unless its own `meaning` says otherwise."""

    def form_of(self, op: Op) -> Form | None:
        return next((form for form in self.forms if form.op is op), None)

    def meaning(self, form: Form, call: TracedCall) -> str:
        text = (form.meaning and form.meaning(call)) or self.default_meaning
        shared = {each for each in form.op.attr_names if all(other.own_name(each) for other in self.forms)}
        special = [
            name
            for name, field in form.op.attrs.model_fields.items()
            if name not in {*shared, *form.names.values()} and call.attrs[name] != form.preset.get(name, field.default)
        ]
        return f"{text} and applies its attr {special[0]}" if special else text


def form(name: str, meaning: Meaning | None = None, *, preset: Mapping[str, Any] | None = None, **names: str) -> Form:
    op = catalogue.OPS[name]
    return Form(op, meaning, names, preset or {}, op.updates)


def _family(*members: Form | str, **more: str) -> Family:
    """Named after its first form. A string lists ops that have the default meaning and attr names."""
    forms = [
        each for member in members for each in (map(form, member.split()) if isinstance(member, str) else [member])
    ]
    order = [op.dialect for op in catalogue.OPS.values()]
    return Family(
        forms[0].op.name.partition(".")[2].lower(), sorted(forms, key=lambda f: order.index(f.op.dialect)), **more
    )


SELECT = _family(
    "numpy.where onnx.Where tosa.select tosa.select@1.1",
    form("tflite.select", meanings.picks_rows),
    form("tflite.select@2.4", meanings.picks_rows),
    "tflite.select_v2 popxl.where",
    form("nd4j.where", meanings.picks_rows),
    default_meaning="broadcasts the condition against the last axes, so that a vector picks columns",
)
COORDINATES = _family(
    "numpy.argwhere tflite.where nd4j.where",
    form("onnx.NonZero", always("gives a row for each axis")),
    default_meaning="gives a row for each true element",
)
ADD = _family(
    "numpy.add numpy.add_ onnx.Add tflite.add nd4j.add popxl.add popxl.add_",
    form("tosa.add", meanings.undefined_overflow),
    default_meaning="adds, wrapping on integer overflow",
)

_TRUNCATES = "rounds an integer quotient toward zero and refuses a divisor of 0"
_NO_ZERO_DIVISOR = "refuses an integer divisor of 0"
_COUNT_UNDEFINED = always("leaves a count outside the width undefined")
_KEEP_NO_AXES = {"keepdims": False}

_ARITHMETIC = [
    _family(
        "numpy.subtract onnx.Sub tflite.sub", form("tosa.sub", meanings.undefined_overflow), default_meaning="wraps"
    ),
    _family("numpy.multiply onnx.Mul tosa.mul tflite.mul", default_meaning="multiplies"),
    _family(
        "numpy.divide",
        form("onnx.Div", for_integers(_TRUNCATES)),
        form("tflite.div", for_integers(_TRUNCATES)),
        form("tosa.intdiv", always("rounds toward zero and leaves a divisor of 0, and overflow, undefined")),
        default_meaning="gives the true quotient as a float",
    ),
    _family(
        "numpy.floor_divide",
        form("tflite.floor_div", by_kind("floors a float64 quotient and refuses a divisor of 0", _NO_ZERO_DIVISOR)),
        default_meaning="floors the exact quotient and allows a divisor of 0",
    ),
    _family(
        "numpy.remainder",
        form("onnx.Mod", for_integers(_NO_ZERO_DIVISOR)),
        form("tflite.floor_mod", by_kind("gives a zero remainder the sign of x", _NO_ZERO_DIVISOR)),
        default_meaning="gives every remainder the sign of the divisor, which may be 0",
    ),
    _family(
        "numpy.pow onnx.Pow tflite.pow",
        form("tosa.pow", always("leaves a negative base, 0 to the power 0 or less, NaN and infinities undefined")),
        default_meaning="follows C's pow",
    ),
    *(
        _family(
            f"numpy.{name} onnx.{name[:3].title()}",
            form(f"tosa.{name}", for_floats("gives NaN if either is, and settles a tie of zeros by position")),
            form(f"tflite.{name}", for_floats("gives y if either is NaN, and on a tie of zeros")),
            default_meaning="gives NaN if either is",
        )
        for name in ("maximum", "minimum")
    ),
    _family(
        "numpy.negative onnx.Neg tflite.neg",
        form("tosa.negate", for_integers("saturates the lowest int8 or int16, and leaves wider overflow undefined")),
        default_meaning="leaves the lowest integer as it is",
    ),
    _family(
        "numpy.abs onnx.Abs tflite.abs",
        form("tosa.abs", meanings.undefined_overflow),
        default_meaning="leaves the lowest integer as it is",
    ),
    _family(
        "numpy.round onnx.Round",
        form("tflite.round", always("rounds -0.5 to +0.0")),
        default_meaning="rounds -0.5 to -0.0",
    ),
    _family(
        form("numpy.clip", min="min", max="max"),
        form("onnx.Clip", min="min", max="max"),
        form("tosa.clamp", for_floats("settles a tie of zeros by position"), min="min_val", max="max_val"),
        default_meaning="takes the maximum and then the minimum",
    ),
    _family("onnx.Relu", form("tflite.relu", always("keeps -0.0")), default_meaning="takes the maximum with +0.0"),
    _family(
        form("numpy.astype", dtype="dtype"),
        form("onnx.Cast", dtype="to"),
        form("tosa.cast", float_to_integer("rounds to the nearest even integer and saturates"), dtype="out_dtype"),
        form("tflite.cast", float_to_integer("rounds toward zero and saturates"), dtype="out_data_type"),
        form("nd4j.cast", dtype="dtype"),
        form("popxl.cast", dtype="data_type"),
        default_meaning="rounds a float toward zero and does not saturate",
    ),
    _family(
        "numpy.bitwise_left_shift",
        form("onnx.BitShift", preset={"direction": "LEFT"}),
        form("tosa.logical_left_shift", _COUNT_UNDEFINED),
        default_meaning="gives 0 for a count outside the width",
    ),
    _family(
        "numpy.bitwise_right_shift",
        form("onnx.BitShift", preset={"direction": "RIGHT"}),
        form("tosa.arithmetic_right_shift", _COUNT_UNDEFINED),
        default_meaning="gives 0 or -1 for a count outside the width",
    ),
]

_SAME_MEANING = [
    "numpy.sign onnx.Sign tflite.sign",
    "numpy.square tflite.square",
    "numpy.reciprocal onnx.Reciprocal tosa.reciprocal",
    "numpy.sqrt onnx.Sqrt tflite.sqrt",
    "tosa.rsqrt tflite.rsqrt",
    "numpy.sigmoid onnx.Sigmoid tosa.sigmoid tflite.logistic",
    "numpy.erf onnx.Erf tosa.erf",
    *(f"numpy.{f} onnx.{f.title()} tosa.{f} tflite.{f}" for f in ("exp", "log", "sin", "cos", "tanh", "floor", "ceil")),
    *(
        f"numpy.{f} onnx.{f.title()}"
        for f in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
    ),
    "numpy.log1p onnx.Log1p",
    "numpy.expm1 onnx.Expm1",
    "numpy.isnan onnx.IsNaN",
    "numpy.isinf onnx.IsInf",
    "numpy.equal onnx.Equal tosa.equal tflite.equal",
    "numpy.not_equal tflite.not_equal",
    "numpy.less onnx.Less tflite.less",
    "numpy.less_equal onnx.LessOrEqual tflite.less_equal",
    "numpy.greater onnx.Greater tosa.greater tflite.greater",
    "numpy.greater_equal onnx.GreaterOrEqual tosa.greater_equal tflite.greater_equal",
    *(f"numpy.logical_{f} onnx.{f.title()} tosa.logical_{f} tflite.logical_{f}" for f in ("and", "or", "not")),
    "numpy.logical_xor onnx.Xor tosa.logical_xor",
    *(f"numpy.bitwise_{f} onnx.Bitwise{f.title()} tosa.bitwise_{f}" for f in ("and", "or", "xor")),
    "numpy.bitwise_invert onnx.BitwiseNot tosa.bitwise_not",
    "numpy.matmul onnx.MatMul",
]

_STRUCTURAL = [
    _family(
        *(form(name, shape="shape") for name in ("numpy.reshape", "onnx.Reshape")),
        *(form(f"{dialect}.reshape", shape="shape") for dialect in ("tosa", "tflite", "nd4j", "popxl")),
    ),
    _family(
        form("numpy.permute_dims", axes="axes"),
        form("onnx.Transpose", axes="perm"),
        form("tosa.transpose", axes="perms"),
        form("tflite.transpose", axes="perm"),
        form("nd4j.permute", axes="axes"),
        form("popxl.transpose", axes="permutation"),
    ),
    _family(
        *(form(name, shape="shape") for name in ("numpy.broadcast_to", "onnx.Expand")),
        *(form(f"{dialect}.broadcast_to", shape="shape") for dialect in ("tflite", "nd4j")),
    ),
    _family(
        form("numpy.tile", repetitions="repetitions"),
        form("onnx.Tile", repetitions="repeats"),
        form("tosa.tile", repetitions="multiples"),
    ),
    _family(form("numpy.squeeze"), form("onnx.Squeeze", axis="axes")),
    _family(form("numpy.expand_dims"), form("onnx.Unsqueeze", preset={"axes": [0]}, axis="axes")),
    _family("numpy.concat", form("onnx.Concat", preset={"axis": 0})),
    _family("numpy.take onnx.Gather"),
    _family("numpy.take_along_axis", form("onnx.GatherElements", preset={"axis": -1})),
    _family(
        form("numpy.arange", start="start", stop="stop", step="step"),
        form("onnx.Range", preset={"start": 0, "delta": 1}, start="start", stop="limit", step="delta"),
    ),
    *(
        _family(f"numpy.{name}", form(f"onnx.Reduce{name.title()}", preset=_KEEP_NO_AXES, axis="axes"))
        for name in ("sum", "prod", "max", "min", "mean")
    ),
    *(_family(f"numpy.arg{end}", form(f"onnx.Arg{end.title()}", preset=_KEEP_NO_AXES)) for end in ("max", "min")),
    _family("numpy.cumulative_sum", form("onnx.CumSum", preset={"axis": 0}, axis="axis")),
    *(
        _family(
            f"numpy.{plain} onnx.{name}",
            form(f"onnx.{name}@11", meanings.reduces_trailing_axes, preset={"axis": -1}),
            default_meaning="spans one axis",
        )
        for plain, name in (("softmax", "Softmax"), ("log_softmax", "LogSoftmax"))
    ),
]

FAMILIES = [SELECT, COORDINATES, ADD, *_ARITHMETIC, *map(_family, _SAME_MEANING), *_STRUCTURAL]
DIALECTS = {each.op.dialect for family in FAMILIES for each in family.forms}


def families_of(op: Op) -> list[Family]:
    return [family for family in FAMILIES if family.form_of(op)]


def find(name: str, operand_count: int, attrs: Mapping[str, Any]) -> tuple[Family, Form]:
    """The family of an op, which may also be named without its dialect. An op in none is its own family."""
    bare = [
        each.op for family in FAMILIES for each in family.forms if each.op.name.lower().endswith(f".{name.lower()}")
    ]
    try:
        op = catalogue.find(name)
    except UnknownOp:
        if not bare:
            raise
        op = bare[0]
    op = op if families_of(op) or not bare else bare[0]
    if name.lower() == "where" and operand_count == 1:
        return COORDINATES, COORDINATES.forms[0]
    found = [(family, each) for family in FAMILIES for each in family.forms if each.op is op]
    if op.all_or_none:
        return found[operand_count == 1]
    fitting = (pair for pair in found if all(attrs.get(key) == value for key, value in pair[1].preset.items()))
    return next(fitting, found[0]) if found else (Family(op.name, [form(op.name)]), form(op.name))


def comparable_ops() -> list[ComparableOp]:
    return [_entry(family) for family in FAMILIES]


def _entry(family: Family) -> ComparableOp:
    first = family.forms[0]
    # The fewer dtypes a form takes, the more of the others take its example too.
    strictest = min(family.forms, key=lambda each: len(each.op.operands[0].dtypes) if each.op.operands else 0)
    source = first if first.op.example else strictest
    example = catalogue.example(source.op)
    if any(operand.variadic for operand in first.tensors):
        operands = [f"x{place}" for place in range(len(example["inputs"]))]
    else:
        operands = [operand.name for operand in first.tensors[: len(example["inputs"])]]
    # An attr that a form presets says which operation it is, so the example of another use must not override it.
    shared = {own: name for name, own in source.names.items()}
    attrs = {shared.get(own, own): value for own, value in example.get("attrs", {}).items() if own not in source.preset}
    return ComparableOp(
        name=family.name,
        ops=[each.op.name for each in family.forms],
        operands=operands,
        example={"inputs": [_with_dtype(given) for given in example["inputs"][: len(operands)]], "attrs": attrs},
    )


def _with_dtype(given: Any) -> Any:
    """Bare values with a dtype that most dialects take. Left bare, 1.0 would come back from JavaScript as 1."""
    if isinstance(given, dict):
        return given
    return {"dtype": {"b": "bool", "i": "int32", "f": "float32"}[np.asarray(given).dtype.kind], "data": given}
