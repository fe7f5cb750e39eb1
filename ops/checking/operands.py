"""One op applied to described operands. pydantic runs its rules, in the order in which errors are promised."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, SkipValidation, model_validator

from tensorops.ops import catalogue
from tensorops.ops.devices import Devices
from tensorops.ops.op import Argument, Op, Role
from tensorops.schemas.dtypes import DType, in_order
from tensorops.schemas.errors import (
    DTypeMismatch,
    DTypeUnsupported,
    PlacementMismatch,
    RankExceeded,
    RankMismatch,
    ShapeMismatch,
    TensorOpsError,
)
from tensorops.schemas.messages import listing
from tensorops.schemas.tensors import ANYWHERE, Placement


class Application(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True, defer_build=True)

    op: SkipValidation[Any]
    arguments: SkipValidation[list[Any]]
    devices: SkipValidation[Devices]

    placement: SkipValidation[Placement] = ANYWHERE
    """Where the op runs."""
    dtypes: SkipValidation[list[DType]] = []
    """What each argument is cast to."""

    @model_validator(mode="after")
    def _placement(self) -> Self:
        devices = {argument.placement.device: argument for argument in reversed(self.arguments)}
        tile_sets = {argument.placement.tile_set: argument for argument in reversed(self.arguments)}
        device = _agreed(devices, "device", "to_device")
        tile_set = _agreed(tile_sets, "tile set", "popxl.io_tile_copy")
        if device and tile_set and not device.startswith("ipu:"):
            raise PlacementMismatch(
                f"{devices[device].name} is on {device}, but {tile_sets[tile_set].name} is on an IPU's {tile_set} "
                "tiles; move one with to_device"
            )
        self.devices.require(device)
        self.placement = Placement(device, tile_set)
        return self

    @model_validator(mode="after")
    def _dtypes(self) -> Self:
        values = [argument for argument in self.arguments if argument.operand.role is Role.VALUE]
        for argument in self.arguments:
            if not (argument.is_bare and argument in values):
                _require_allowed(argument, argument.dtype)
        targets = iter(self.op.dtype(values) if values else ())
        self.dtypes = [next(targets) if each.operand.role is Role.VALUE else each.dtype for each in self.arguments]
        for argument, dtype in zip(self.arguments, self.dtypes, strict=True):
            if argument.is_bare:
                _require_allowed(argument, dtype)
        return self

    @model_validator(mode="after")
    def _shapes(self) -> Self:
        for rule in self.op.shape:
            rule(self.arguments)
        return self


def apply(op: Op, arguments: list[Argument], devices: Devices) -> Application:
    """Check the arguments. A refusal names any other version of the op that would accept them."""
    try:
        return Application(op=op, arguments=arguments, devices=devices)
    except (DTypeUnsupported, DTypeMismatch, RankExceeded, RankMismatch, ShapeMismatch) as error:
        accepting = [
            other.name for other in catalogue.versions(op) if other is not op and _accepts(other, arguments, devices)
        ]
        if accepting:
            raise type(error)(
                f"{error.detail}; or call {listing(accepting, 'or')}, which accepts this", error.loc
            ) from None
        raise


def _accepts(op: Op, arguments: list[Argument], devices: Devices) -> bool:
    if {argument.operand.name for argument in arguments} - op.by_name.keys():
        return False
    rebound = [argument._replace(operand=op.by_name[argument.operand.name]) for argument in arguments]
    try:
        Application(op=op, arguments=rebound, devices=devices)
    except TensorOpsError:
        return False
    return True


def _agreed(holders: dict[str | None, Argument], what: str, mover: str) -> str | None:
    stated = [(place, argument) for place, argument in reversed(holders.items()) if place is not None]
    if len(stated) > 1:
        found = listing(f"{argument.name} on {place}" for place, argument in stated)
        raise PlacementMismatch(f"operands need the same {what}, got {found}; nothing moves implicitly, so use {mover}")
    return stated[0][0] if stated else None


def _require_allowed(argument: Argument, dtype: DType) -> None:
    operand = argument.operand
    # An empty list has no values to tell its dtype by, and makes as good a shape or list of axes as any.
    if dtype in operand.dtypes or (operand.role is Role.CONSTANT and 0 in argument.shape):
        return
    remedy = "give the scalar as a tensor with a dtype" if argument.is_bare else "cast it, or state its dtype"
    raise DTypeUnsupported(f"{argument.name} must be {listing(in_order(operand.dtypes), 'or')}, got {dtype}; {remedy}")
