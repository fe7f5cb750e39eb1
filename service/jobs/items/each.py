"""An item's `each`: makes an item for each file that its pattern matches."""

import glob
from typing import Any
from urllib.parse import quote as percent_encode

from tensorops.schemas import seeds
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.inputs import Location
from tensorops.schemas.messages import about, quote, validate
from tensorops.schemas.requests import JobItem


class Template:
    def __init__(self, document: dict[str, Any]) -> None:
        each = document["each"]
        if type(each) is not dict or len(each) != 1:
            raise InvalidRequest(
                "each maps one input's name to a pattern; give the files that go with it a uri with {stem}", ("each",)
            )
        ((self._name, given),) = each.items()
        self._location = given if type(given) is dict else {"uri": given}
        with about("each", "each"):
            location = validate(Location, self._location)
            if location.stack:
                raise InvalidRequest("it gives one file at a time; a stack goes in inputs, where it may have {stem}")
        self.pattern = location.uri
        self._seed = validate(JobItem, {"each": each, "seed": document.get("seed")}).seed
        self._rest = {field: value for field, value in document.items() if field != "each"}
        self._rest["inputs"] = inputs = document.get("inputs") or {}
        if type(inputs) is not dict:
            raise InvalidRequest("with each, inputs is a map by name", ("inputs",))
        if self._name in inputs:
            remedy = 'for its options, give each a map such as {"uri": PATTERN, "array": "red"}'
            raise InvalidRequest(f"{quote(self._name)} is in both each and inputs; {remedy}", ("each",))

    def item(self, uri: str, stem: str) -> dict[str, Any]:
        item: dict[str, Any] = _with_stem(self._rest, stem)
        item["inputs"][self._name] = {**self._location, "uri": uri}
        return item if self._seed is None else {**item, "seed": seeds.derived(self._seed, uri)}


def _with_stem(part: Any, stem: str) -> Any:
    if type(part) is list:
        return [_with_stem(each, stem) for each in part] if dict in map(type, part) else part
    if type(part) is not dict or b"nd" in part:
        return part
    if type(uri := part.get("uri")) is str:
        stem = glob.escape(stem) if part.get("stack") else stem
        return {**part, "uri": uri.replace("{stem}", percent_encode(stem) if uri.startswith("file://") else stem)}
    return {key: _with_stem(value, stem) for key, value in part.items()}
