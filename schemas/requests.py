"""Request bodies. The tensors and nodes inside them are validated one by one, where their names are known."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    JsonValue,
    RootModel,
    SkipValidation,
    StrictInt,
    StrictStr,
    model_validator,
)

from tensorops.schemas.dtypes import DType
from tensorops.schemas.inputs import (
    HIGHEST_VERSION,
    Device,
    Location,
    Model,
    ProgramName,
    Size,
    StoredName,
    TensorForm,
    TileSet,
)
from tensorops.schemas.seeds import Seeded


def _named(entries: Any) -> Any:
    if type(entries) is not dict or not all(type(name) is str for name in entries):
        raise ValueError("expected a map with names for keys")
    return entries


def _listed(entries: Any) -> Any:
    if type(entries) is not list:
        raise ValueError("expected a list")
    return entries


def _listed_or_named(entries: Any) -> Any:
    if type(entries) not in (list, dict):
        raise ValueError("expected a list, or a map by name")
    return entries if type(entries) is list else _named(entries)


listed = AfterValidator(_listed)

LONGEST_NAME = 1024
NodeName: TypeAlias = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME)]
TimeToLive: TypeAlias = Annotated[float, Field(gt=0, le=10**9)]


class OutputSpec(Model):
    """The options for one output. A declared dtype or shape is checked; a null size matches any."""

    model_config = ConfigDict(serialize_by_alias=True)

    name: Annotated[str | None, Field(description="Which tensor. Without it, the output at this position")] = None
    rename: Annotated[NodeName | None, Field(alias="as", description="The result's name in the reply")] = None
    dtype: DType | None = None
    shape: Annotated[list[Size | None], Field(max_length=32, fail_fast=True)] | None = None
    store: Annotated[StoredName | None, Field(description="Keep the result resident under this name")] = None
    ttl: Annotated[TimeToLive | None, Field(description="Seconds for which a stored result is kept")] = None
    uri: Annotated[
        str | None, Field(description="In a job, where to write it, in the format that its ending names")
    ] = None
    overwrite: Annotated[bool, Field(description="Whether the result may replace what is at `uri`")] = False
    skip_existing: Annotated[bool, Field(description="If `uri` is there, the item succeeds without running")] = False
    dims: Annotated[
        Annotated[list[NodeName], Field(max_length=32, fail_fast=True)] | None,
        Field(description="Its dimension names in Zarr or NetCDF. By default, those that reach it from the inputs"),
    ] = None
    chunks: Annotated[
        Annotated[list[Annotated[Size, Field(gt=0, lt=2**63)]], Field(max_length=32, fail_fast=True)] | None,
        Field(description="The shape of its chunks in Zarr or NetCDF"),
    ] = None
    attrs: Annotated[dict[str, JsonValue] | None, Field(description="Its attributes in Zarr or NetCDF")] = None

    def __repr__(self) -> str:
        """It is a part of each call's key in the plan cache, and pydantic's own takes several times as long."""
        return f"OutputSpec({self.__dict__})"

    @property
    def label(self) -> str | None:
        return self.rename or self.name

    @property
    def has_zarr_options(self) -> bool:
        return not (self.dims is None and self.chunks is None and self.attrs is None)

    @model_validator(mode="after")
    def _one_destination(self) -> Self:
        if self.store and self.uri is not None:
            raise ValueError("give store or uri, not both")
        if (self.ttl and not self.store) or (self.overwrite and self.uri is None):
            raise ValueError("ttl goes only with store, and overwrite only with uri")
        if self.uri is None and (self.skip_existing or self.has_zarr_options):
            raise ValueError("skip_existing, dims, chunks and attrs go only with uri")
        if self.skip_existing and self.overwrite:
            raise ValueError("give skip_existing or overwrite, not both")
        if self.dims and len(set(self.dims)) < len(self.dims):
            raise ValueError("dims must all differ")
        return self


Operands: TypeAlias = Annotated[
    SkipValidation[list[TensorForm | None] | dict[str, TensorForm | None]], AfterValidator(_listed_or_named)
]
NamedInputs: TypeAlias = Annotated[SkipValidation[dict[str, TensorForm]], AfterValidator(_named)]
Attrs: TypeAlias = Annotated[SkipValidation[dict[str, Any]], AfterValidator(_named)]
Outputs: TypeAlias = Annotated[SkipValidation[list[OutputSpec | str]], listed]
Encoding: TypeAlias = Annotated[Literal["b64"] | None, Field(description="`b64` puts the reply's data in base64")]


class OpRequest(Seeded):
    """One op's operands, as a list or by name."""

    inputs: Operands = Field(default_factory=list)
    attrs: Attrs | None = None
    outputs: Outputs | None = None
    encoding: Encoding = None


class NodeSpec(Model):
    """One op in a graph. Among its inputs a string is a name, and anything else a tensor."""

    name: NodeName
    op: str
    inputs: Operands = Field(default_factory=list)
    attrs: Attrs | None = None
    outputs: Annotated[
        Annotated[list[NodeName | None], Field(max_length=1024, fail_fast=True)] | None,
        Field(description="Names for its results, in order"),
    ] = None
    when: Annotated[NodeName | None, Field(description="A bool scalar. If it is false, the node is skipped")] = None
    hidden: Annotated[bool, Field(description="Whether `all_tensors` leaves it out")] = False
    label: Annotated[NodeName | None, Field(description="What a profile calls it, if not by its name")] = None
    stands_for: Annotated[
        tuple[Annotated[int, Field(ge=0, lt=2**31)], NodeName] | None,
        Field(description="For `diff`, the index and op of the node in a model's file whose result it gives"),
    ] = None


class GraphSpec(Model):
    expr: str | None = None
    nodes: Annotated[SkipValidation[list[NodeSpec]], listed] | None = None
    outputs: Outputs | None = None
    encoding: Encoding = None


class RunRequest(GraphSpec, Seeded):
    """A computation over named inputs: either `expr`, or `nodes` with `outputs`."""

    inputs: NamedInputs = Field(default_factory=dict)


class LoopBody(GraphSpec):
    inputs: Annotated[list[NodeName], Field(max_length=8192, fail_fast=True)]


class DeclaredInput(Model):
    """What a program requires of one input. Any part may be left out, and a null size matches any."""

    dtype: DType | None = None
    shape: Annotated[list[Size | None], Field(max_length=32, fail_fast=True)] | None = None
    device: Device | None = None
    tile_set: TileSet | None = None


class Quantization(Model):
    """An element stands for `scale * (element - zero_point)`. Lists have one number for each position on `axis`."""

    scale: float | Annotated[list[float], Field(fail_fast=True)]
    zero_point: int | Annotated[list[int], Field(fail_fast=True)] = 0
    axis: int | None = None


class Labels(
    RootModel[Annotated[list[StrictStr], Field(fail_fast=True)] | Annotated[list[StrictInt], Field(fail_fast=True)]]
):
    """What an output's integers stand for, as positions in this list; or, of scores, what their columns do."""


class AliasSpec(Model):
    """For each further name, the tensor's own. An input and an output may have the same one."""

    inputs: Annotated[SkipValidation[dict[str, str]], AfterValidator(_named)] = Field(default_factory=dict)
    outputs: Annotated[SkipValidation[dict[str, str]], AfterValidator(_named)] = Field(default_factory=dict)


class ProgramDefinition(GraphSpec):
    """A body for `/v1/run` whose inputs are declared, or only listed by name. An input that has data is a default."""

    inputs: Annotated[
        SkipValidation[list[str] | dict[str, DeclaredInput | TensorForm | None]], AfterValidator(_listed_or_named)
    ] = Field(default_factory=dict)
    quantization: Annotated[SkipValidation[dict[str, Quantization]], AfterValidator(_named)] = Field(
        default_factory=dict, description="What the description says of quantised inputs and outputs, by name"
    )
    labels: Annotated[SkipValidation[dict[str, Labels]], AfterValidator(_named)] = Field(
        default_factory=dict, description="What the description says of a classifier's outputs, by name"
    )
    described: Annotated[SkipValidation[dict[str, DeclaredInput]], AfterValidator(_named)] = Field(
        default_factory=dict,
        description="By name, the dtype and shape that the description gives where it cannot tell them. Not checked",
    )
    aliases: AliasSpec = Field(default_factory=AliasSpec, description="Further names by which a call may go")


class ProgramRequest(Seeded):
    """A program's inputs, as a list or by name. An entry of `outputs` names one of its tensors, or goes by position."""

    inputs: Operands = Field(default_factory=list)
    outputs: Outputs | None = None
    encoding: Encoding = None


class ActivateRequest(Model):
    """The version that is to be current. It may be left out if the path has it, as in `name@3`."""

    version: Annotated[int, Field(ge=1, le=HIGHEST_VERSION, strict=True)] | None = None


class JobItem(Seeded):
    """What any item may have."""

    each: Annotated[
        Annotated[dict[str, str | Location], Field(min_length=1, max_length=1)] | None,
        Field(
            description="An input's name and a pattern, such as `scenes/*.npy`: one item for each matching file, in "
            "sorted order. `{stem}` in any `uri` of the item is the file's name without its ending. An output "
            "whose `uri` ends in `.parquet`, and has no `{stem}`, is one table with a row for each file"
        ),
    ] = None


class OpItem(OpRequest, JobItem):
    """An op's body, with the op's name."""

    op: str


class RunItem(RunRequest, JobItem):
    """A body for `/v1/run`."""


class ProgramItem(ProgramRequest, JobItem):
    """A call of a stored program, as that is at submission."""

    program: ProgramName


class JobRequest(Model):
    """Independent calls. If any fails its checks, the whole submission is refused."""

    items: Annotated[SkipValidation[list[OpItem | RunItem | ProgramItem]], listed]
    name: Annotated[str | None, Field(max_length=256, pattern=r"^[^\x00]*$", description="A label of your own")] = None


class PatchRequest(Model):
    """A change to part of a resident tensor: `set` or `add`, each with `rows` or `slice`; or `append`."""

    set: Annotated[SkipValidation[TensorForm | None], Field(description="New values, which broadcast")] = None
    add: Annotated[SkipValidation[TensorForm | None], Field(description="Values to add, which broadcast")] = None
    append: Annotated[SkipValidation[TensorForm | None], Field(description="Rows to add at the end")] = None
    rows: Annotated[SkipValidation[TensorForm | None], Field(description="Positions on the first axis")] = None
    slice: Annotated[str | None, Field(max_length=1024, description="As in NumPy: `1:3,:`")] = None

    @property
    def change(self) -> tuple[str, Any]:
        return next((kind, value) for kind, value in self if value is not None)

    @model_validator(mode="after")
    def _one_change_in_one_place(self) -> Self:
        if sum(each is not None for each in (self.set, self.add, self.append)) != 1:
            raise ValueError("give one of set, add and append")
        places = (self.rows is not None) + (self.slice is not None)
        if self.append is not None and places:
            raise ValueError("append takes neither rows nor slice")
        if self.append is None and places != 1:
            raise ValueError('give either rows or slice; the slice "..." is the whole tensor')
        return self


class PatchesRequest(RootModel[dict[StoredName, SkipValidation[PatchRequest]]]):
    """A change to each of several resident tensors, by name."""
