"""The exception hierarchy. Each class is one code of the HTTP contract; codes are stable, wording may change."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self


class TensorOpsError(Exception):
    """The base class of every error. `detail` says why, and `loc` is the path to the cause within the request."""

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500

    def __init__(self, detail: str, loc: tuple[str | int, ...] = ()) -> None:
        super().__init__(detail)
        self.detail = detail
        self.loc = loc

    def __str__(self) -> str:
        return self.detail

    def _within(self, subject: str, *loc: str | int) -> Self:
        """A copy that names the enclosing op, node or operand in its `detail` and `loc`."""
        return type(self)(f"{subject}: {self.detail}" if subject else self.detail, (*loc, *self.loc))

    def to_problem(self) -> dict[str, Any]:
        """The error as RFC 9457 problem details."""
        title = self.code.replace("_", " ").capitalize()
        problem = {"status": self.status, "title": title, "code": self.code, "detail": self.detail}
        return {**problem, "loc": list(self.loc)} if self.loc else problem

    @staticmethod
    def from_problem(problem: Mapping[str, Any]) -> "TensorOpsError":
        """The error that `to_problem` describes. A code from a later version gives the base class."""
        kind = _BY_CODE.get(problem["code"], TensorOpsError)
        return kind(problem["detail"], tuple(problem.get("loc", ())))

    def __init_subclass__(cls) -> None:
        if "code" in vars(cls):
            _BY_CODE.setdefault(cls.code, cls)


_BY_CODE: dict[str, type[TensorOpsError]] = {}


class MalformedBody(TensorOpsError):
    """The body is not well-formed in its format."""

    code, status = "malformed_body", 400


class Unauthorized(TensorOpsError):
    """The API key is missing or wrong."""

    code, status = "unauthorized", 401


class Forbidden(TensorOpsError):
    """The request refers to something that the operator has not allowed."""

    code, status = "forbidden", 403


class NotFound(TensorOpsError):
    """There is no such route, tensor, program or job."""

    code, status = "not_found", 404


class UnknownOp(NotFound):
    """There is no such op."""

    code = "unknown_op"


class MethodNotAllowed(TensorOpsError):
    """The route exists, but not for this HTTP method."""

    code, status = "method_not_allowed", 405


class Timeout(TensorOpsError):
    """The upload stalled."""

    code, status = "timeout", 408


class Conflict(TensorOpsError):
    """The request contradicts what is already stored."""

    code, status = "conflict", 409


class NotReady(TensorOpsError):
    """The job has not produced this result yet."""

    code, status = "not_ready", 409


class VersionMismatch(TensorOpsError):
    """If-Match or If-None-Match does not hold."""

    code, status = "version_mismatch", 412


class LimitExceeded(TensorOpsError):
    """The request, or its result, is over one of the service's limits."""

    code, status = "limit_exceeded", 413


class UnsupportedMediaType(TensorOpsError):
    """The body's type or encoding is not one that this route reads."""

    code, status = "unsupported_media_type", 415


class Unprocessable(TensorOpsError):
    """The request is well-formed and breaks a rule. Each kind of rule has a subclass."""

    status = 422


class InvalidRequest(Unprocessable):
    """A field or attr is unknown, missing or of the wrong type."""

    code = "invalid_request"


class InvalidTensor(Unprocessable):
    """A tensor's dtype, shape and data do not fit together."""

    code = "invalid_tensor"


class InvalidGraph(Unprocessable):
    """A graph or expression has a cycle, an unknown or repeated name, or syntax that is not allowed."""

    code = "invalid_graph"


class InvalidValue(Unprocessable):
    """An operand holds a value that the op refuses, such as an index out of range."""

    code = "invalid_value"


class ArityMismatch(Unprocessable):
    """The op got too few or too many operands."""

    code = "arity_mismatch"


class PlacementMismatch(Unprocessable):
    """Operands are on different devices or tile sets."""

    code = "placement_mismatch"


class DeviceUnavailable(Unprocessable):
    """The device is not there."""

    code = "device_unavailable"


class DTypeUnsupported(Unprocessable):
    """An operand has a dtype that it may not have."""

    code = "dtype_unsupported"


class DTypeMismatch(Unprocessable):
    """Operands have dtypes that are allowed alone but not together."""

    code = "dtype_mismatch"


class RankExceeded(Unprocessable):
    """An operand has more axes than the dialect allows."""

    code = "rank_exceeded"


class RankMismatch(Unprocessable):
    """An operand has the wrong number of axes."""

    code = "rank_mismatch"


class ShapeMismatch(Unprocessable):
    """Any other shape rule is broken."""

    code = "shape_mismatch"


class OutputMismatch(Unprocessable):
    """A declared output differs from the result."""

    code = "output_mismatch"


class UnpredictableResult(Unprocessable):
    """The dialect leaves the result undefined for these values."""

    code = "unpredictable_result"


class Untranslatable(Unprocessable):
    """The call is valid, but no graph in the target dialect gives the same result for all values."""

    code = "untranslatable"


class Overloaded(TensorOpsError):
    """The service has no room for the request now. Try again later."""

    code, status = "overloaded", 503


class Unavailable(TensorOpsError):
    """The service, or something it needs, cannot be reached. Try again later."""

    code, status = "unavailable", 503


class DeadlineExceeded(TensorOpsError):
    """The call ran out of time."""

    code, status = "deadline_exceeded", 504


class StorageFull(TensorOpsError):
    """The disk or the quota is full. Nothing was changed."""

    code, status = "storage_full", 507
