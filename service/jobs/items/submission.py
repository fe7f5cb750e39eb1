"""Checks a job before it is queued, and pins what its items read."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensorops.ops.graphs.calls import output_specs
from tensorops.ops.programs import Program
from tensorops.schemas.codecs import msgpack
from tensorops.schemas.errors import Forbidden, InvalidRequest, InvalidTensor, NotFound, TensorOpsError, Unavailable
from tensorops.schemas.limits import KIB, MIB, TRUSTED
from tensorops.schemas.messages import about, quote
from tensorops.schemas.seeds import given_or_drawn
from tensorops.service.jobs.files.destinations import Destination
from tensorops.service.jobs.files.patterns import Match, Patterns, matches
from tensorops.service.jobs.files.roots import Roots
from tensorops.service.jobs.files.sources import InMemory, Source
from tensorops.service.jobs.items import each
from tensorops.service.jobs.items.checking import Item, ItemChecker, may_skip
from tensorops.service.jobs.items.gathering import IN_TABLE, Table, check_table, split_off_table
from tensorops.service.store.files.paths import StoragePath
from tensorops.service.store.migrations.documents import stamp
from tensorops.service.store.pins import Pins
from tensorops.service.store.tensors.residents import Resident
from tensorops.service.store.tensors.snapshots import Snapshot

_LARGEST_COPIED = 4 * KIB  # A larger item with `each` is kept once, and not once for each file.
_MOST_TRIED = 16  # files, of which one must pass an item's checks


class Checked(NamedTuple):
    is_small: bool
    payload: bytes
    destinations: Sequence[Destination]
    stores: bool = False
    file: str | None = None
    inputs: Sequence[StoragePath] = ()
    stem: str | None = None
    """The file's, if the payload is a template that it shares with the others of an `each`."""
    is_table: bool = False
    """Whether it stands for the table that gathers the others of its `each`."""


class Submission:
    def __init__(self, documents: Sequence[Any], checker: ItemChecker, pins: Pins, snapshot: Snapshot) -> None:
        self._checker, self._pins, self._snapshot, self._lock = checker, pins, snapshot, threading.Lock()
        self._loaded: dict[str, Program] = {}
        self._stacked: set[str] = set()
        self._count = len(documents)
        by_index = checker.roots.threads.map(
            lambda index: self._items_of(index, documents[index]), range(len(documents))
        )
        _require_independent(by_index, Patterns(sorted(self._stacked), checker.roots))
        self.items, self.tables = list[Checked](), list[Checked]()
        for items in by_index:
            start = len(self.items)
            self.items += [item for item in items if not item.is_table]
            if (last := items[-1]).is_table:
                table = Table(last.destinations[0].spec, start, len(self.items))
                self.tables.append(last._replace(payload=table.encode()))

    @property
    def has_pins(self) -> bool:
        return bool(self._snapshot.seen or self._loaded)

    def resident(self, name: str) -> tuple[Resident, Source]:
        with self._lock:
            resident = self._snapshot.get(name)
        return resident, InMemory(resident.tensor.values)

    def program(self, name: str) -> Program:
        with self._lock:
            if name not in self._loaded:
                self._pins.pin_program(name)
                self._loaded[name] = Program(self._pins.programs.definition(name), TRUSTED)
            return self._loaded[name]

    def _items_of(self, index: int, document: Any) -> list[Checked]:
        with about(f"items[{index}]", "items", index):
            if type(document) is dict and document.get("each") is not None:
                return self._expanded(document)
            item = self._check(document)
            payload = msgpack.encode_to_keep(
                stamp(document if item and not item.call.graph.draws else _seeded(document))
            )
            if item is None:
                return [Checked(True, payload, _usable(self._destinations(document)))]
            is_small = item.is_small and len(payload) <= MIB
            inputs = [file.path for file in item.files]
            return [Checked(is_small, payload, _usable(item.destinations), item.stores, None, inputs)]

    def _check_item(self, document: Any) -> Item:
        item = self._checker.check(document, self, is_isolated=True)
        self._stacked.update([file.uri for file in item.opened.values() if file.stacked])
        return item

    def _check(self, document: Any) -> Item | None:
        """`None` for an item that is to be skipped, and whose input files are no longer there to be read."""
        try:
            return self._check_item(document)
        except (NotFound, InvalidTensor):
            if not may_skip(document) or not all(
                found.require_usable() for found in self._destinations(document) if found.spec.skip_existing
            ):
                raise
        if "program" in document:
            self.program(document["program"])
        return None

    def _expanded(self, document: dict[str, Any]) -> list[Checked]:
        """The item is checked with one file. What is wrong with another fails only the item for that file."""
        document, table = split_off_table(document, (checker := self._checker).settings)
        template, tables = each.Template(document), []
        with about("", "each"):
            found = matches(template.pattern, checker.roots)
        with self._lock:
            self._count += len(found) - 1
            checker.settings.enforce("max_job_items", self._count, "the job has {} items", "split it")
        tried, sample = self._sample(template, found)
        if sample.call.graph.draws:
            template = each.Template(document := _seeded(document))
        if sample.stores and len(found) > 1:
            raise InvalidRequest("every file's output would be stored under one name; give it a uri with {stem}")
        for file in sample.opened.values() if found[1:] else ():
            if file.clock and file.location.units is None:
                raise InvalidRequest(
                    f"{quote(file.uri)} is in {quote(file.clock.units)}, and other files may count otherwise; "
                    f'to convert them all, give that input "units": "{file.clock.units}"'
                )
        if table:
            skipped = check_table(destination := Destination.of(table, checker.roots), sample, checker.engine)
            tables += [Checked(False, b"", [destination], is_table=True)] if skipped is None else []
            document = {**document, IN_TABLE: skipped or []}
        listed = {own.path for own in self._destinations(template.item(tried.uri, tried.stem))}
        of_the_program = [own for own in sample.destinations if own.path not in listed]
        overwrites = any(own.spec.overwrite for own in sample.destinations) or (table and table.overwrite)
        is_shared = len(whole := msgpack.encode_to_keep(stamp(document))) > _LARGEST_COPIED
        is_small_by_size: dict[int, bool] = {}

        def checked(match: Match) -> Checked:
            item, is_small = template.item(match.uri, match.stem), sample.is_small
            files = [
                given for given in item["inputs"].values() if type(given) is dict and type(given.get("uri")) is str
            ]
            self._stacked.update([given["uri"] for given in files if given.get("stack")])
            inputs = _input_paths(files, checker.roots, besides=None if overwrites else match.uri)
            # A file of another size may be another kind of work.
            if match.size and tried.size and (match.size > 2 * tried.size if is_small else 2 * match.size < tried.size):
                with suppress(TensorOpsError):
                    if (bits := match.size.bit_length()) not in is_small_by_size:
                        is_small_by_size[bits] = self._check_item(item).is_small
                    is_small = is_small_by_size[bits]
            item |= {IN_TABLE: document[IN_TABLE]} if table else {}
            payload, stem = (whole, match.stem) if is_shared else (msgpack.encode_to_keep(stamp(item)), None)
            destinations = _usable([*self._destinations(item), *of_the_program])
            return Checked(is_small, payload, destinations, sample.stores, match.uri, inputs, stem)

        return [*checker.roots.threads.map(checked, found), *tables]

    def _sample(self, template: each.Template, found: Sequence[Match]) -> tuple[Match, Item]:
        """A file that passes the item's checks. If none of a few from all over the list does, the item is at fault."""
        errors = []
        for match in found[:: -(-len(found) // _MOST_TRIED)]:
            try:
                return match, self._check_item(template.item(match.uri, match.stem))
            except (Forbidden, Unavailable):
                raise
            except TensorOpsError as error:
                errors.append(about(f"with {quote(match.uri)}").applied_to(error))
        raise errors[0]

    def _destinations(self, document: Any) -> list[Destination]:
        specs = output_specs(document.get("outputs"), self._checker.settings)
        return [Destination.of(spec, self._checker.roots) for spec in specs if spec.uri is not None]


def _seeded(document: dict[str, Any]) -> dict[str, Any]:
    """So that every attempt draws the same numbers."""
    return {**document, "seed": given_or_drawn(document.get("seed"))}


def _input_paths(files: Sequence[dict[str, Any]], roots: Roots, besides: str | None) -> list[StoragePath]:
    single = (given for given in files if given["uri"] != besides and not given.get("stack"))
    paths = [(roots.resolve(given["uri"]), given.get("array")) for given in single]
    return [*(path for path, _ in paths), *(path / array for path, array in paths if type(array) is str)]


def _usable(destinations: Sequence[Destination]) -> Sequence[Destination]:
    for destination in destinations:
        destination.require_usable()
        destination.require_as_named()
    return destinations


def _require_independent(by_index: Sequence[Sequence[Checked]], stacked: Patterns) -> None:
    """Items run in any order, so none may write what another writes or reads."""
    writers: dict[StoragePath, Checked] = {}
    readers = Counter(path for items in by_index for item in items for path in set(item.inputs))
    for index, items in enumerate(by_index):
        for item, destination in ((one, output) for one in items for output in one.destinations):
            uri, earlier = quote(destination.uri), writers.get(destination.path)
            writers[destination.path] = item
            if earlier and earlier.file and item.file and earlier.file != item.file:
                files = f"{quote(earlier.file)} and {quote(item.file)}"
                problem = f"the outputs for {files} both go to {uri}; each needs its own {{stem}}"
            elif earlier:
                problem = f"another output also goes to {uri}"
            elif pattern := next(stacked.matching(destination.path), None):
                problem = (
                    f"the output {uri} matches the stacked pattern {quote(pattern)}, so another item, another try or "
                    "the next job would read it; write it elsewhere"
                )
            elif destination.spec.overwrite and readers[destination.path] > (destination.path in item.inputs):
                remedy = "write it elsewhere" if item.is_table else "use two jobs"
                problem = f"another item reads {uri}, and may run before or after it is replaced; {remedy}"
            else:
                continue
            raise about(f"items[{index}]", "items", index).applied_to(InvalidRequest(problem, ("outputs",)))
