"""Every route of the service, as a conversation.

Wherever a tensor may stand, a caller may give an array, anything with `__array__` or DLPack, nested
lists, a number, or a map as in a request: `{"ref": "name"}`, or `{"data": array, "device": "ipu:0"}`.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from tensorops.client import documents
from tensorops.client.conversation import Conversation, Received, Send, route
from tensorops.client.retries import Exchanges, once, path
from tensorops.schemas.codecs import safetensors
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import NotReady, TensorOpsError
from tensorops.schemas.python import as_results

Document: TypeAlias = dict[str, Any]
Inputs: TypeAlias = Sequence[Any] | Mapping[str, Any]
Outputs: TypeAlias = Sequence[str | Mapping[str, Any]] | None

_AS_FILE = {"accept": safetensors.MEDIA_TYPE}
_LONG_POLL = 5


class Routes(Exchanges):
    # Running

    @route
    def call(self, op: str, /, *inputs: Any, **attrs: Any) -> Conversation[Any]:
        """Run one op on operands given by position, with attrs as keywords.

        The result is a writable array, or a tuple of them for an op with several. For an add in place
        on a `ref`, it is the tensor's description, with its new `version`.
        """
        return as_results((yield from self._compute(path("ops", op), {"inputs": inputs, "attrs": attrs})))

    @route
    def evaluate(self, expr: str, /, **inputs: Any) -> Conversation[Any]:
        """Compute an expression over the named inputs. The result is an array, or a tuple if there are several."""
        return as_results((yield from self._compute("/v1/run", {"expr": expr, "inputs": inputs})))

    @route
    def run_op(
        self,
        op: str,
        inputs: Inputs,
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: Outputs = None,
        dry_run: bool = False,
        if_version: int | None = None,
        idempotency_key: str | None = None,
    ) -> Conversation[Document]:
        """`call` with every option. By name, each output's array, or its description if it has no data."""
        body = {"inputs": inputs, "attrs": attrs, "outputs": outputs}
        return (yield from self._compute(path("ops", op), body, dry_run, idempotency_key, if_version))

    @route
    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        expr: str | None = None,
        nodes: Sequence[Mapping[str, Any]] | None = None,
        outputs: Outputs = None,
        dry_run: bool = False,
        if_version: int | None = None,
        idempotency_key: str | None = None,
    ) -> Conversation[Document]:
        """Run an expression, or nodes with outputs. The result is as from `run_op`."""
        body = {"inputs": inputs, "expr": expr, "nodes": nodes, "outputs": outputs}
        return (yield from self._compute("/v1/run", body, dry_run, idempotency_key, if_version))

    def _compute(
        self,
        target: str,
        request: Document,
        dry_run: bool = False,
        key: str | None = None,
        if_version: int | None = None,
    ) -> Conversation[Document]:
        body = documents.computation(request)
        inputs = body["inputs"].values() if isinstance(body["inputs"], dict) else body["inputs"]
        # A key makes the service hash the body, so a call that cannot change anything goes without.
        entries = (*inputs, *body.get("attrs", {}).values(), *body.get("outputs", ()))
        may_write = key or any(isinstance(entry, dict) and entry.keys() & {"ref", "store"} for entry in entries)
        headers = once(key, if_version) if may_write else {}
        return documents.outputs((yield from self._ask("POST", target, body, headers, dry_run=dry_run or None)))

    # Dialects

    @route
    def compare(
        self,
        op: str | None = None,
        inputs: Inputs = (),
        attrs: Mapping[str, Any] | None = None,
        *,
        expr: str | None = None,
        ops: Sequence[str] | None = None,
        observed: Any = None,
        tolerance: Mapping[str, float] | None = None,
    ) -> Conversation[Document]:
        """Each dialect's result for an op or an expression, and how they part. Each result's `data` is an array."""
        request = {"op": op, "expr": expr, "inputs": inputs, "attrs": attrs, "ops": ops, "tolerance": tolerance}
        body = {**documents.computation(request), "observed": documents.operand(observed)}
        reply = yield from self._ask("POST", "/v1/compare", body)
        for result in reply["results"].values():
            for output in result.get("outputs", ()):
                if "data" in output:
                    (output["data"],) = documents.outputs({"outputs": [output]}).values()
        return dict(reply)

    @route
    def translate(
        self, op: str, to: str, inputs: Inputs, attrs: Mapping[str, Any] | None = None
    ) -> Conversation[Document]:
        """The `nodes` and `outputs`, for `run`, that do in the dialect `to` what the op does on such operands."""
        body = documents.computation({"op": op, "to": to, "inputs": inputs, "attrs": attrs})
        return dict((yield from self._ask("POST", "/v1/translate", body)))

    # The catalogue and the service

    @route
    def list_ops(self) -> Conversation[list[Document]]:
        """Every op's operands, rules and attrs, and an example."""
        return list((yield from self._ask("GET", "/v1/ops"))["ops"])

    @route
    def get_op(self, name: str) -> Conversation[Document]:
        return dict((yield from self._ask("GET", path("ops", name))))

    @route
    def list_devices(self) -> Conversation[list[Document]]:
        return list((yield from self._ask("GET", "/v1/devices"))["devices"])

    @route
    def is_ready(self) -> Conversation[bool]:
        outcome = yield Send("GET", "/readyz", [], {}, {})
        return isinstance(outcome, Received) and outcome.status == 200

    # Programs

    @route
    def put_program(self, name: str, program: Mapping[str, Any] | bytes) -> Conversation[Document]:
        """Store a definition such as `{"expr": "x + y"}`, or an ONNX model's bytes. Gives its inputs and outputs."""
        if isinstance(program, bytes):
            reply = yield from self._exchange(
                "PUT", path("programs", name), [program], {"content-type": "application/x-onnx"}, {}
            )
            return dict(documents.decode(reply))
        return dict((yield from self._ask("PUT", path("programs", name), documents.computation(program))))

    @route
    def get_program(self, name: str) -> Conversation[Document]:
        return dict((yield from self._ask("GET", path("programs", name))))

    @route
    def list_programs(self) -> Conversation[list[Document]]:
        return (yield from self._pages("/v1/programs", "programs"))

    @route
    def delete_program(self, name: str) -> Conversation[None]:
        yield from self._ask("DELETE", path("programs", name))

    @route
    def run_program(
        self,
        name: str,
        inputs: Inputs,
        *,
        outputs: Outputs = None,
        dry_run: bool = False,
        idempotency_key: str | None = None,
    ) -> Conversation[Document]:
        """The result is as from `run_op`."""
        key = idempotency_key or once()["idempotency-key"]  # The program itself may store its outputs.
        return (
            yield from self._compute(
                path("programs", name, "run"), {"inputs": inputs, "outputs": outputs}, dry_run, key
            )
        )

    # Resident tensors

    @route
    def put_tensor(
        self,
        name: str,
        tensor: Any,
        *,
        device: str | None = None,
        tile_set: str | None = None,
        ttl: float | None = None,
        if_version: int | None = None,
        if_absent: bool = False,
    ) -> Conversation[Document]:
        """Keep a tensor under a name, for `ttl` seconds or for good. Gives its description, with its `version`."""
        parts, media_type = documents.one_tensor(tensor)
        headers = {
            "content-type": media_type,
            **once(None, if_version),
            **({"if-none-match": "*"} if if_absent else {}),
        }
        params = {"device": device, "tile_set": tile_set, "ttl": ttl}
        return dict(documents.decode((yield from self._exchange("PUT", path("tensors", name), parts, headers, params))))

    @route
    def get_tensor(self, name: str, slice: str | None = None) -> Conversation[Array]:
        """A resident tensor, or a slice of it such as `"1:3,:"`."""
        return documents.only_array(
            (yield from self._exchange("GET", path("tensors", name), [], _AS_FILE, {"slice": slice}))
        )

    @route
    def get_tensor_and_version(self, name: str) -> Conversation[tuple[Array, int]]:
        """For a later change with `if_version`."""
        reply = yield from self._exchange("GET", path("tensors", name), [], _AS_FILE, {})
        return documents.only_array(reply), int(reply.headers["etag"].strip('"'))

    @route
    def swap_tensor(
        self, name: str, replacement: Any, *, if_version: int | None = None, idempotency_key: str | None = None
    ) -> Conversation[Array]:
        """Replace the value, with a tensor or a scalar to fill it with, and give the old one."""
        parts, media_type = documents.one_tensor(replacement)
        headers = {"content-type": media_type, **_AS_FILE, **once(idempotency_key, if_version)}
        return documents.only_array(
            (yield from self._exchange("POST", path("tensors", name, "swap"), parts, headers, {}))
        )

    @route
    def list_tensors(self) -> Conversation[list[Document]]:
        return (yield from self._pages("/v1/tensors", "tensors"))

    @route
    def delete_tensor(self, name: str, *, if_version: int | None = None) -> Conversation[None]:
        yield from self._ask("DELETE", path("tensors", name), headers=once(None, if_version))

    # Jobs

    @route
    def submit_job(
        self, items: Iterable[Mapping[str, Any]], *, idempotency_key: str | None = None
    ) -> Conversation[Document]:
        """Each item is `{"op", "inputs", ...}` or `{"expr", "inputs", ...}`. Gives the job, with its `id`."""
        body = {"items": [documents.computation(item) for item in items]}
        return dict((yield from self._ask("POST", "/v1/jobs", body, once(idempotency_key))))

    @route
    def get_job(self, job_id: str, *, wait: float | None = None) -> Conversation[Document]:
        """A job's state and progress: at once, or as soon as it ends within `wait` seconds."""
        return dict((yield from self._ask("GET", path("jobs", job_id), wait=wait)))

    @route
    def wait_for_job(self, job_id: str, timeout: float = float("inf")) -> Conversation[Document]:
        """The job once it has ended, in whatever state. Raises `NotReady` after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            left = max(deadline - time.monotonic(), 0)
            job: Document = yield from self._ask("GET", path("jobs", job_id), wait=round(min(left, _LONG_POLL), 3))
            if job["finished_at"] is not None:
                return job
            if left <= _LONG_POLL:
                raise NotReady(f"the job is still {job['state']} after {timeout:g} s")

    @route
    def list_jobs(self) -> Conversation[list[Document]]:
        """Newest first."""
        return (yield from self._pages("/v1/jobs", "jobs"))

    @route
    def get_job_result(self, job_id: str, index: int) -> Conversation[Document]:
        """One item's outputs by name, as from `run_op`. If the item failed, its error is raised."""
        return documents.outputs((yield from self._ask("GET", path("jobs", job_id, "results", str(index)))))

    @route
    def list_job_results(self, job_id: str) -> Conversation[list[Document | TensorOpsError]]:
        """For every item, its outputs by name, or else its error: `NotReady` if it has not run."""
        entries = yield from self._pages(path("jobs", job_id, "results"), "results")
        return [
            TensorOpsError.from_problem(entry["error"]) if "error" in entry else documents.outputs(entry)
            for entry in entries
        ]

    @route
    def cancel_job(self, job_id: str) -> Conversation[Document]:
        return dict((yield from self._ask("POST", path("jobs", job_id, "cancel"))))

    @route
    def delete_job(self, job_id: str) -> Conversation[None]:
        yield from self._ask("DELETE", path("jobs", job_id))
