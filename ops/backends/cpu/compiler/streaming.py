"""A second entry to a formula's loop, which writes past the caches.

An ordinary store first reads the line that it is about to overwrite. For a result that the caches cannot
hold, that is a quarter of all the traffic. LLVM's vectoriser will not emit the other kind of store, since
it cannot know the alignment, so its output is edited, and a guard makes sure of the alignment.
"""

import re

from tensorops.ops.backends.cpu.compiler.intrinsics import LINE_BYTES

_VECTOR_STORE = re.compile(r"^(\s*store <(\d+) x (\w+)> .*?), align \d+", re.MULTILINE)
_BYTES = {"i8": 1, "i16": 2, "half": 2, "i32": 4, "float": 4, "i64": 8, "double": 8}
_MARK = "!1000000"

_GUARD = """
declare void @kernel(ptr, i64, i64, i64)

define void @streaming(ptr %frame, i64 %start, i64 %stop, i64 %scratch) {{
  %result = load i64, ptr %frame
  %offset = mul i64 %start, {itemsize}
  %first = add i64 %result, %offset
  %within = urem i64 %first, {line}
  %aligned = icmp eq i64 %within, 0
  %loop = select i1 %aligned, ptr @"{entry}", ptr @kernel
  tail call void %loop(ptr %frame, i64 %start, i64 %stop, i64 %scratch)
  ret void
}}

{mark} = !{{i32 1}}
"""


def with_streaming_entry(assembly: str, entry: str, itemsize: int) -> str:
    """The loop stores only its result, in whole vectors from `start` on. So if the first is aligned, all are."""

    def streamed(store: re.Match[str]) -> str:
        nbytes = int(store[2]) * _BYTES.get(store[3], 0)
        if nbytes < 16 or nbytes.bit_count() != 1:
            return store[0]
        return f"{store[1]}, align {min(nbytes, LINE_BYTES)}, !nontemporal {_MARK}"

    guard = _GUARD.format(entry=entry, itemsize=itemsize, line=LINE_BYTES, mark=_MARK)
    return _VECTOR_STORE.sub(streamed, assembly) + guard
