"""The clients' public methods: one sans-I/O flow for each route of the service.

A tensor argument may be an array, anything with `__array__` or DLPack, nested
lists, a number, or a map as in a request: `{"ref": "name"}`, or `{"data": array, "device": "ipu:0"}`.
"""

import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from tensorops.client import serialization
from tensorops.client.replies import (
    CompareReply,
    DeviceEntry,
    DiffReply,
    Job,
    OpEntry,
    ProgramEntry,
    ResidentEntry,
    Result,
    Results,
    TensorDescription,
    TranslateReply,
)
from tensorops.client.retries import idempotent, path
from tensorops.client.sansio import Flow, Request, Response, route
from tensorops.client.serialization import computation, decode_tensor, encode_tensor
from tensorops.client.temporaries import Temporaries
from tensorops.schemas.codecs import safetensors
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidRequest, NotFound, NotReady, TensorOpsError
from tensorops.schemas.messages import quote
from tensorops.schemas.python import as_results, take_seed

if TYPE_CHECKING:
    from tensorops.array_api.array_object import Array as LazyArray

Document: TypeAlias = dict[str, Any]
Inputs: TypeAlias = Sequence[Any] | Mapping[str, Any]
Outputs: TypeAlias = Sequence[str | Mapping[str, Any]] | None

_ACCEPT_SAFETENSORS = {"accept": safetensors.MEDIA_TYPE}
_LONG_POLL = 5  # seconds


class Routes(Temporaries):
    _address: Hashable

    # Running

    @route
    def call(self, op: str, /, *inputs: Any, seed: int | None = None, **attrs: Any) -> Flow[Result]:
        """Run one op on operands given by position, with attrs as keywords.

        The result is a writable array, or a tuple of them for an op with several. For an add in place
        on a `ref`, it is the tensor's description, with its new `version`. `seed` fixes a random op's numbers.
        """
        return as_results((yield from self._compute(path("ops", op), {"inputs": inputs, "attrs": attrs, "seed": seed})))

    @route
    def evaluate(self, expr: str, /, **inputs: Any) -> Flow[Result]:
        """Compute an expression over the named inputs. The result is an array, or a tuple if there are several.

        `seed` fixes its random numbers, unless it reads an input of that name.
        """
        seed = take_seed(expr, inputs)
        return as_results((yield from self._compute("/v1/run", {"expr": expr, "inputs": inputs, "seed": seed})))

    @route
    def run_op(
        self,
        op: str,
        inputs: Inputs,
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: Outputs = None,
        seed: int | None = None,
        dry_run: bool = False,
        profile: bool = False,
        if_version: int | None = None,
        idempotency_key: str | None = None,
    ) -> Flow[Results]:
        """`call` with every option. By name, each output's array, or its description if it has no data.

        The result's attribute `seed` has the seed that was given or drawn, if the op is random. With `profile`, the
        attribute of that name has the seconds of each step.
        """
        body = {"inputs": inputs, "attrs": attrs, "outputs": outputs, "seed": seed}
        return (yield from self._compute(path("ops", op), body, dry_run, idempotency_key, if_version, profile=profile))

    @route
    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        expr: str | None = None,
        nodes: Sequence[Mapping[str, Any]] | None = None,
        outputs: Outputs = None,
        seed: int | None = None,
        dry_run: bool = False,
        profile: bool = False,
        if_version: int | None = None,
        idempotency_key: str | None = None,
    ) -> Flow[Results]:
        """Run an expression, or nodes with outputs. The result is as from `run_op`."""
        body = {"inputs": inputs, "expr": expr, "nodes": nodes, "outputs": outputs, "seed": seed}
        return (yield from self._compute("/v1/run", body, dry_run, idempotency_key, if_version, profile=profile))

    def _compute(
        self,
        target: str,
        request: Document,
        dry_run: bool = False,
        key: str | None = None,
        if_version: int | None = None,
        **flags: bool,
    ) -> Flow[Results]:
        body = computation(request)
        inputs = body["inputs"].values() if isinstance(body["inputs"], dict) else body["inputs"]
        # A key makes the service hash the body, so a call that cannot change anything goes without.
        entries = (*inputs, *body.get("attrs", {}).values(), *body.get("outputs", ()))
        may_write = key or any(isinstance(entry, dict) and entry.keys() & {"ref", "store"} for entry in entries)
        headers = idempotent(key, if_version) if may_write else {}
        query = {name: flag or None for name, flag in {"dry_run": dry_run, **flags}.items()}
        reply = yield from self._fetch("POST", target, body, headers, **query)
        for output in reply["outputs"]:
            if "ref" in output:
                self._note_write(output["ref"], output.get("version"))
        return serialization.outputs(reply)

    # Lazy arrays. The checker that they need is imported on first use.

    @route
    def array(self, name: str, *, shape: Sequence[int | None] | None = None) -> Flow["LazyArray"]:
        """A resident tensor as a lazy array of `tensorops.array_api`. Only its description is fetched.

        It follows later puts and patches, and refuses another dtype or shape. With `None` in `shape`, sizes may change.
        """
        from tensorops.array_api.tracing import resident

        return resident(self, name, (yield from self._describe(name)), shape)

    @route
    def compute(self, *arrays: "LazyArray") -> Flow[tuple[Array, ...]]:
        """The values of lazy arrays, computed on this service in one call."""
        from tensorops.array_api.running import fetch

        return (yield from fetch(arrays, self))

    @route
    def store_array(
        self, name: str, array: "LazyArray", *, ttl: float | None = None, if_version: int | None = None
    ) -> Flow[TensorDescription]:
        """Compute a lazy array and keep it as a resident tensor. Returns its description and `version`.

        The array then stands for what was stored. Any other that needs the name's old value keeps that.
        """
        from tensorops.array_api.storing import store

        return cast(TensorDescription, (yield from store(self, name, array, ttl, idempotent(None, if_version))))

    def _describe(self, name: str) -> Flow[Mapping[str, Any]]:
        entries: list[Document] = (yield from self._fetch("GET", "/v1/tensors", prefix=name, limit=1))["tensors"]
        if not entries or entries[0]["name"] != name:
            raise NotFound(f"there is no resident tensor {quote(name)}; PUT it first")
        return entries[0]

    def _run_graph(self, request: Mapping[str, Any], headers: Mapping[str, str]) -> Flow[Results]:
        body = {**request, **computation({"inputs": request["inputs"]})}
        return serialization.outputs((yield from self._fetch("POST", "/v1/run", body, headers)))

    def _note_write(self, name: str, version: int | None = None) -> None:
        """Tell the lazy arrays, if there are any, that a resident tensor has changed."""
        if residents := sys.modules.get("tensorops.array_api.residents"):
            residents.note_write(self._address, name, version)

    def _change(self, *request: Any, **options: Any) -> Flow[ResidentEntry]:
        entry = yield from self._fetch_as(ResidentEntry, *request, **options)
        self._note_write(entry["name"], entry["version"])
        return entry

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
    ) -> Flow[CompareReply]:
        """Each dialect's result for an op or an expression, and how they differ. Each result's `data` is an array."""
        request = {"op": op, "expr": expr, "inputs": inputs, "attrs": attrs, "ops": ops, "tolerance": tolerance}
        body = {**computation(request), "observed": serialization.operand(observed)}
        reply = yield from self._fetch_as(CompareReply, "POST", "/v1/compare", body)
        for result in reply["results"].values():
            for output in result.get("outputs", ()):
                if "data" in output:
                    output["data"] = serialization.to_array(output)
        return reply

    @route
    def translate(
        self, op: str, to: str, inputs: Inputs, attrs: Mapping[str, Any] | None = None
    ) -> Flow[TranslateReply]:
        """The `nodes` and `outputs`, for `run`, that do in the dialect `to` what the op does on such operands."""
        body = computation({"op": op, "to": to, "inputs": inputs, "attrs": attrs})
        return (yield from self._fetch_as(TranslateReply, "POST", "/v1/translate", body))

    # The catalogue and the service

    @route
    def list_ops(self) -> Flow[list[OpEntry]]:
        """Every op's operands, rules and attrs, and an example."""
        return list((yield from self._fetch("GET", "/v1/ops"))["ops"])

    @route
    def get_op(self, name: str) -> Flow[OpEntry]:
        return (yield from self._fetch_as(OpEntry, "GET", path("ops", name)))

    @route
    def list_devices(self) -> Flow[list[DeviceEntry]]:
        return list((yield from self._fetch("GET", "/v1/devices"))["devices"])

    @route
    def is_ready(self) -> Flow[bool]:
        outcome = yield Request("GET", "/readyz", [], {}, {})
        return isinstance(outcome, Response) and outcome.status == 200

    # Programs

    @route
    def put_program(
        self,
        name: str,
        program: Mapping[str, Any] | bytes | str | os.PathLike[str] | Callable[..., Any],
        *,
        inputs: Mapping[str, Mapping[str, Any]] | None = None,
        signature: str | None = None,
        activate: bool = True,
        if_version: int | None = None,
        idempotency_key: str | None = None,
    ) -> Flow[ProgramEntry]:
        """Store a definition such as `{"expr": "x + y"}`, a model's bytes, the file of either at a path, or a function.

        A model's external data is sent along with its file. A function is called once, on lazy arrays of the `dtype`
        and `shape` that `inputs` gives for each name, with `None` for a free size. `signature` picks one of a
        TFLite model's.

        It is the name's next version, and with `activate` it is current, and warm, on return. `if_version` is the
        version that must be current until then. Returns its `version`, `digest`, inputs and outputs.
        """
        if callable(program):
            from tensorops.array_api.tracing import definition_of

            program = definition_of(program, inputs, self)
        elif inputs is not None:
            raise InvalidRequest("inputs goes only with a function; a definition or a model declares its own")
        body = serialization.encode_program(program)
        headers, params = (
            idempotent(idempotency_key, if_version),
            {"signature": signature, "activate": None if activate else False},
        )
        return (yield from self._fetch_as(ProgramEntry, "PUT", path("programs", name), body, headers, **params))

    @route
    def activate_program(
        self, name: str, version: int, *, if_version: int | None = None, idempotency_key: str | None = None
    ) -> Flow[ProgramEntry]:
        """Make a kept version current, on every worker and replica, once it is warm."""
        return (yield from self._activate(name, version, if_version, idempotency_key))

    @route
    def roll_back_program(self, name: str) -> Flow[ProgramEntry]:
        """Activate the version that was current before this one. Doing that twice leads back."""
        kept = yield from self._fetch("GET", path("programs", name, "versions"))
        if not (replaced := [each for each in kept["versions"] if each["replaced_at"]]):
            raise NotFound(f"the program {quote(name)} keeps no version that has served before; activate one by number")
        last = max(replaced, key=lambda each: datetime.fromisoformat(each["replaced_at"]))
        return (yield from self._activate(name, last["version"], kept["current"], None))

    def _activate(self, name: str, version: int, if_version: int | None, key: str | None) -> Flow[ProgramEntry]:
        target, headers = path("programs", name, "activate"), idempotent(key, if_version)
        return (yield from self._fetch_as(ProgramEntry, "POST", target, {"version": version}, headers))

    @route
    def list_versions(self, name: str) -> Flow[list[ProgramEntry]]:
        """The versions of a program that are kept, oldest first."""
        return list((yield from self._fetch("GET", path("programs", name, "versions")))["versions"])

    @route
    def get_program_stats(self, name: str | None = None) -> Flow[list[Document]]:
        """Triton's statistics for each version of a program, or of all, on the node that answers."""
        model = "" if name is None else path("programs", name).removeprefix("/v1/programs")
        return list((yield from self._fetch("GET", f"/v2/models{model}/stats"))["model_stats"])

    @route
    def get_program(self, name: str) -> Flow[ProgramEntry]:
        return (yield from self._fetch_as(ProgramEntry, "GET", path("programs", name)))

    @route
    def list_programs(self, prefix: str | None = None) -> Flow[list[ProgramEntry]]:
        return (yield from self._paginate("/v1/programs", "programs", prefix=prefix))

    @route
    def delete_program(self, name: str, *, if_version: int | None = None) -> Flow[None]:
        """Delete a program with all its versions, or as `name@3` one that is not current."""
        yield from self._request("DELETE", path("programs", name), headers=idempotent(None, if_version))

    @route
    def run_program(
        self,
        name: str,
        inputs: Inputs,
        *,
        outputs: Outputs = None,
        all_tensors: bool = False,
        seed: int | None = None,
        dry_run: bool = False,
        profile: bool = False,
        idempotency_key: str | None = None,
    ) -> Flow[Results]:
        """Run a program's current version, or `name@3`. `outputs` may name inner tensors.

        The result is as from `run_op`, and its attribute `version` says which one answered.
        """
        key = idempotency_key or idempotent()["idempotency-key"]  # The program itself may store its outputs.
        body = {"inputs": inputs, "outputs": outputs, "seed": seed}
        target = path("programs", name, "run")
        return (yield from self._compute(target, body, dry_run, key, all_tensors=all_tensors, profile=profile))

    @route
    def diff(
        self,
        name: str,
        inputs: Inputs = (),
        *,
        samples: Iterable[Inputs] | None = None,
        against: str | None = None,
        observed: Mapping[str, Any] | None = None,
        tolerance: Mapping[str, float] | None = None,
        seed: int | None = None,
    ) -> Flow[DiffReply]:
        """Hold a stored program, node by node, to another one or to a device's values for its tensors."""
        body = computation({"inputs": inputs, "against": against, "tolerance": tolerance, "seed": seed})
        if samples is not None:
            body["samples"] = [computation({"inputs": each})["inputs"] for each in samples]
        if observed is not None:
            body["observed"] = {tensor: serialization.operand(values) for tensor, values in observed.items()}
        return (yield from self._fetch_as(DiffReply, "POST", path("programs", name, "diff"), body))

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
    ) -> Flow[ResidentEntry]:
        """Store a tensor under a name, for `ttl` seconds or until deleted. Returns its description and `version`."""
        headers = idempotent(None, if_version) | ({"if-none-match": "*"} if if_absent else {})
        params = {"device": device, "tile_set": tile_set, "ttl": ttl}
        return (yield from self._change("PUT", path("tensors", name), encode_tensor(tensor), headers, **params))

    @route
    def get_tensor(self, name: str, slice: str | None = None) -> Flow[Array]:
        """A resident tensor, or a slice of it such as `"1:3,:"`."""
        reply = yield from self._request("GET", path("tensors", name), headers=_ACCEPT_SAFETENSORS, slice=slice)
        return decode_tensor(reply)

    @route
    def get_tensor_and_version(self, name: str) -> Flow[tuple[Array, int]]:
        """A resident tensor and its version, which a later write can pass as `if_version`."""
        reply = yield from self._request("GET", path("tensors", name), headers=_ACCEPT_SAFETENSORS)
        return decode_tensor(reply), int(reply.headers["etag"].strip('"'))

    @route
    def swap_tensor(
        self, name: str, replacement: Any, *, if_version: int | None = None, idempotency_key: str | None = None
    ) -> Flow[Array]:
        """Replace the value, with a tensor or a scalar to fill it with, and return the old one."""
        headers = _ACCEPT_SAFETENSORS | idempotent(idempotency_key, if_version)
        reply = yield from self._request("POST", path("tensors", name, "swap"), encode_tensor(replacement), headers)
        self._note_write(name)
        return decode_tensor(reply)

    @route
    def patch_tensor(
        self,
        name: str,
        *,
        set: Any = None,
        add: Any = None,
        append: Any = None,
        rows: Any = None,
        slice: str | None = None,
        if_version: int | None = None,
        idempotency_key: str | None = None,
    ) -> Flow[ResidentEntry]:
        """Set or add to some `rows` or a `slice`, or append rows. Returns the tensor's description and `version`."""
        body = serialization.patch({"set": set, "add": add, "append": append, "rows": rows, "slice": slice})
        return (yield from self._change("PATCH", path("tensors", name), body, idempotent(idempotency_key, if_version)))

    @route
    def patch_tensors(
        self, patches: Mapping[str, Mapping[str, Any]], *, idempotency_key: str | None = None
    ) -> Flow[list[ResidentEntry]]:
        """Change several tensors in one commit. Each patch has the arguments of `patch_tensor`."""
        body = {name: serialization.patch(patch) for name, patch in patches.items()}
        entries = list((yield from self._fetch("PATCH", "/v1/tensors", body, idempotent(idempotency_key)))["tensors"])
        for entry in entries:
            self._note_write(entry["name"], entry["version"])
        return entries

    @route
    def list_tensors(self, prefix: str | None = None) -> Flow[list[ResidentEntry]]:
        return (yield from self._paginate("/v1/tensors", "tensors", prefix=prefix))

    @route
    def delete_tensor(self, name: str, *, if_version: int | None = None) -> Flow[None]:
        yield from self._request("DELETE", path("tensors", name), headers=idempotent(None, if_version))
        self._note_write(name)

    # Jobs

    @route
    def submit_job(
        self, items: Iterable[Mapping[str, Any]], *, name: str | None = None, idempotency_key: str | None = None
    ) -> Flow[Job]:
        """Each item has `inputs` and one of `op`, `expr`, `nodes` and `program`. Returns the job, with its `id`."""
        body = {"items": [computation(item) for item in items], **({} if name is None else {"name": name})}
        return (yield from self._fetch_as(Job, "POST", "/v1/jobs", body, idempotent(idempotency_key)))

    @route
    def get_job(self, job_id: str, *, wait: float | None = None) -> Flow[Job]:
        """A job's state and progress: at once, or as soon as it ends within `wait` seconds."""
        return (yield from self._fetch_as(Job, "GET", path("jobs", job_id), wait=wait))

    @route
    def wait_for_job(self, job_id: str, timeout: float = float("inf")) -> Flow[Job]:
        """The job once it has ended, in whatever state. Raises `NotReady` after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            left = max(deadline - time.monotonic(), 0)
            job = yield from self._fetch_as(Job, "GET", path("jobs", job_id), wait=round(min(left, _LONG_POLL), 3))
            if job["finished_at"] is not None:
                return job
            if left <= _LONG_POLL:
                raise NotReady(f"the job is still {job['state']} after {timeout:g} s")

    @route
    def list_jobs(self) -> Flow[list[Job]]:
        """Every job, newest first."""
        return (yield from self._paginate("/v1/jobs", "jobs"))

    @route
    def get_job_result(self, job_id: str, index: int) -> Flow[Results]:
        """One item's outputs by name, as from `run_op`. If the item failed, its error is raised."""
        return serialization.outputs((yield from self._fetch("GET", path("jobs", job_id, "results", str(index)))))

    @route
    def list_job_results(self, job_id: str) -> Flow[list[Results | TensorOpsError]]:
        """For every item, its outputs by name, or else its error: `NotReady` if it has not run."""
        entries = yield from self._paginate(path("jobs", job_id, "results"), "results")
        return [
            TensorOpsError.from_problem(entry["error"]) if "error" in entry else serialization.outputs(entry)
            for entry in entries
        ]

    @route
    def list_job_failures(self, job_id: str) -> Flow[list[Document]]:
        """For each failed item, its `index`, its `error`, and the `file` that `each` made it for, if any."""
        entries = yield from self._paginate(path("jobs", job_id, "results"), "results", state="failed")
        return [{"file": None, **entry, "error": TensorOpsError.from_problem(entry["error"])} for entry in entries]

    @route
    def retry_job(self, job_id: str) -> Flow[Job]:
        """Run the failed items again."""
        return (yield from self._fetch_as(Job, "POST", path("jobs", job_id, "retry")))

    @route
    def cancel_job(self, job_id: str) -> Flow[Job]:
        return (yield from self._fetch_as(Job, "POST", path("jobs", job_id, "cancel")))

    @route
    def delete_job(self, job_id: str) -> Flow[None]:
        yield from self._request("DELETE", path("jobs", job_id))
