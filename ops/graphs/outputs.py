"""Which tensors a call gives back, and under which names."""

from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches

from tensorops.ops.graphs.graph import Graph, Name, Output
from tensorops.schemas.errors import InvalidGraph, OutputMismatch
from tensorops.schemas.messages import listing, quote, suggestion
from tensorops.schemas.requests import OutputSpec


def resolve_outputs(graph: Graph, results_of: Callable[[Name], Sequence[str]]) -> list[Output]:
    """One output for each tensor of the reply, with its final name. `results_of` names an input's or a node's."""

    def split(output: Output) -> list[Output]:
        results = results_of(output.source)
        if output.result is not None or list(results) == ["output"]:
            return [output._replace(name=output.name or "output")]
        prefix = f"{output.name}." if output.name else ""
        return [output._replace(result=result, name=prefix + result) for result in results]

    outputs = [part for output in graph.outputs for part in split(output)]
    for entries, by_name in graph.selections:
        # A tensor that stands for several results is given in parts, and each of those can be asked for.
        stems = {spec.name.rpartition(".")[0] for spec in entries if spec.name and spec.name not in graph.tensors}
        parts = {str(part.name): part for name in stems & graph.tensors.keys() for part in split(graph.tensors[name])}
        known = {**parts, **graph.tensors, **{str(output.name): output for output in outputs}}
        selects = by_name and any(spec.name is not None for spec in entries)
        chosen = []
        for position, spec in enumerate(entries):
            if selects and spec.name is not None:
                output = _find(spec.name, known, position)
            elif position < len(outputs):
                output = outputs[position]
                _require_own_name(spec, output, known, position)
            else:
                raise OutputMismatch(f"outputs has {len(entries)} entries, but there are {len(outputs)}", ("outputs",))
            chosen += split(output._replace(name=spec.label or output.name, spec=spec))
        outputs = chosen if selects else chosen + outputs[len(chosen) :]

    names: set[str | None] = set()
    for output in outputs:
        if output.name in names:
            raise InvalidGraph(f"the output {quote(output.name)} is asked for twice", ("outputs",))
        names.add(output.name)
    if graph.gives_all_tensors:
        inner = (part for layer in graph.layers for name in layer.tensors for part in split(graph.tensors[name]))
        outputs += [part for part in inner if part.name not in names]
    return outputs


def unchecked_outputs(graph: Graph) -> list[Output]:
    """The outputs as known without operands. An op with any number of results is given one for each entry."""
    nodes = {node.name: node for node in graph.nodes}
    count = max([1, *(len(selection.entries) for selection in graph.selections)])
    numbered = [f"output_{position}" for position in range(count)]

    def results_of(source: Name) -> Sequence[str]:
        if not (node := nodes.get(source)):
            return ["output"]
        if not node.inner:
            return node.op.outputs or numbered
        names = [str(output.name) for output in unchecked_outputs(node.inner.graph)]
        return names if len(names) > 1 else ["output"]

    return resolve_outputs(graph, results_of)


def _find(name: str, known: Mapping[str, Output], position: int) -> Output:
    if name not in known:
        hint = suggestion(name, known) or f"; there are {listing(map(quote, known))}."
        raise OutputMismatch(f"there is no tensor {quote(name)}{hint} To rename one, use `as`", ("outputs", position))
    return known[name]._replace(name=name)


def _require_own_name(spec: OutputSpec, output: Output, names: Collection[str], position: int) -> None:
    """Where entries go by position, one that looks like another result's name was meant for that result."""
    if spec.name is None:
        return
    words = {name.lower(): name for name in names if not name[-1].isdigit()}  # output_0 and output_1 look alike.
    nearest = [words[word] for word in get_close_matches(spec.name[:64].lower(), words, n=1)]
    if (spec.name if spec.name in names else next(iter(nearest), output.name)) != output.name:
        problem = f"outputs go by position, and here stands {output.name}, not {quote(spec.name)}; `as` renames it"
        raise OutputMismatch(problem, ("outputs", position))
