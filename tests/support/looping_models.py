"""Small ONNX models with loops and sequences, each with inputs and what Python's own loops make of them."""

import numpy as np
import onnx

RNG = np.random.default_rng(0)
X, ROWS = RNG.standard_normal(3, np.float32), RNG.standard_normal((5, 3), np.float32)


def model_of(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}').SerializeToString()


def doubling(n, x):
    return x * 2 ** max(n, 0), np.float32([x * 2**turn + turn for turn in range(n)]).reshape(-1, 3)


def until_large(x):
    seen = []
    while abs(x).max() < 100:
        seen.append(x := x * 3)
    return x, np.float32(seen).reshape(-1, 3)


def collatz(n):
    path = [int(n)]
    while path[-1] != 1:
        path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
    return [np.int64(path)]


MODELS = {
    "counted": (
        """(int64 n, float[3] x) => (float[3] last, float[N, 3] all) {
        last, all = Loop <body = b (int64 i, bool go, float[3] y) => (bool on, float[3] next, float[3] row) {
            on = Identity(go)  next = Add(y, y)  turn = Cast <to = 1> (i)  row = Add(y, turn) }> (n, "", x) }""",
        [(np.array(n), X) for n in (4, 1, 0, -2, 5)],
        doubling,
    ),
    "conditional": (
        """(float[3] x) => (float[3] last, float[N, 3] all) <float limit = {100}> {
        a = Abs(x)  m = ReduceMax <keepdims = 0> (a)  first = Less(m, limit)
        last, all = Loop <body = b (int64 i, bool go, float[3] y) => (bool on, float[3] next, float[3] row) {
            three = Constant <value = float {3}> ()  next = Mul(y, three)  row = Identity(next)
            b = Abs(next)  k = ReduceMax <keepdims = 0> (b)  on = Less(k, limit) }> ("", first, x) }""",
        [(X,), (X * np.float32(1e-36),), (X * 1000,)],
        until_large,
    ),
    "growing and branching": (
        """(int64 n) => (int64[N] path) <int64 one = {1}, int64 two = {2}, int64 three = {3}, int64[1] zero = {0}> {
        start = Unsqueeze(n, zero)  first = Greater(n, one)
        last, path = Loop <body = b (int64 i, bool go, int64 k, int64[M] so_far) => (bool on, int64 j, int64[L] more) {
            odd = Mod(k, two)  is_odd = Equal(odd, one)
            j = If <then_branch = t () => (int64 up) { thrice = Mul(k, three)  up = Add(thrice, one) },
                    else_branch = e () => (int64 down) { down = Div(k, two) }> (is_odd)
            new = Unsqueeze(j, zero)  more = Concat <axis = 0> (so_far, new)  on = Greater(j, one)
        }> ("", first, n, start) }""",
        [(np.array(n),) for n in (6, 1, 27)],
        collatz,
    ),
    "nested": (
        """(float[T, 3] rows) => (float[T] totals) <float nothing = {0}> {
        totals = Scan <num_scan_inputs = 1, body = b (float[3] row) => (float total) {
            total = Scan <num_scan_inputs = 1, body = c (float before, float e) => (float after) {
                after = Add(before, e) }> (nothing, row) }> (rows) }""",
        [(ROWS,), (ROWS[:2],), (ROWS[:3],)],
        lambda rows: [rows[:, 0] + rows[:, 1] + rows[:, 2]],
    ),
    "turned": (
        """(float[3, T] columns, float[3] x) => (float[3] last, float[3, T] all) {
        last, all = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[3] y, float[3] e) => (float[3] next, float[3] row) {
                next = Add(y, e)  row = Mul(next, x) }> (x, columns) }""",
        [(ROWS.T, X), (ROWS.T[:, :4], X)],
        lambda columns, x: [
            (sums := np.cumsum([x, *columns.T[::-1]], 0)[1:])[-1],
            (sums * x)[::-1].T,
        ],
    ),
    "a list that grows": (
        """(int64 n, float[T, 3] rows) => (float[N, 3] joined, int64 count) <int64[1] zero = {0}, int64 one = {1}> {
        empty = SequenceEmpty <dtype = 1> ()
        list = Loop <body = b (int64 i, bool go, seq(float[M, 3]) s) => (bool on, seq(float[M, 3]) t) {
            on = Identity(go)  j = Add(i, one)  end = Unsqueeze(j, zero)  head = Slice(rows, zero, end)
            t = SequenceInsert(s, head) }> (n, "", empty)
        joined = ConcatFromSequence <axis = 0> (list)  count = SequenceLength(list) }""",
        [(np.array(n), ROWS) for n in (3, 1)],
        lambda n, rows: [np.concat([rows[: turn + 1] for turn in range(n)]), n],
    ),
    "a list that is read": (
        """(float[T, 3] rows) => (float[3] total) <float[3] nothing = {0, 0, 0}> {
        list = SplitToSequence <keepdims = 0> (rows)  n = SequenceLength(list)
        total = Loop <body = b (int64 i, bool go, float[3] before) => (bool on, float[3] after) {
            on = Identity(go)  row = SequenceAt(list, i)  after = Add(before, row) }> (n, "", nothing) }""",
        [(ROWS,), (ROWS[:2],)],
        lambda rows: [np.cumsum(rows, 0)[-1]],
    ),
    "edited lists": (
        """(float[5, 3] rows, int64 at) => (float[A, 3] picked, float[B, 3] joined, float[5, 2, 3] stacked)
        <int64 two = {2}, int64 one = {1}> {
        parts = SplitToSequence(rows, two)  longer = SequenceInsert(parts, rows, one)
        shorter = SequenceErase(longer, at)  picked = SequenceAt(shorter, at)
        joined = ConcatFromSequence <axis = 0> (shorter)
        minus = Neg(rows)  pair = SequenceConstruct(rows, minus)
        stacked = ConcatFromSequence <axis = -2, new_axis = 1> (pair) }""",
        [(ROWS, np.array(at)) for at in (0, -2)],
        lambda rows, at: [
            (parts := [rows[:2], rows, rows[2:4], rows[4:]], parts.pop(at))[0][at],
            np.concat(parts),
            np.stack([rows, -rows], 1),
        ],
    ),
    "an optional": (
        """(bool has, float[3] x) => (bool found, float[3] y) {
        maybe = If <then_branch = t () => (optional(float[3]) a) { minus = Neg(x)  a = Optional(minus) },
            else_branch = e () => (optional(float[3]) b) { b = Optional <type : type_proto = float[3]> () }> (has)
        found = OptionalHasElement(maybe)
        y = If <then_branch = u () => (float[3] c) { c = OptionalGetElement(maybe) },
                else_branch = v () => (float[3] d) { d = Identity(x) }> (found) }""",
        [(np.array(has), X) for has in (True, False)],
        lambda has, x: [has, -x if has else x],
    ),
}
"""Each one's text, the inputs of some calls, and a function from those to its outputs."""
