// The tasks of the primitives that are not elementwise. View 0 is always the result.

template <class T> using Combine = T (*)(T, T);

// The order of sorting, in which NaN is last.
template <class T> bool before(T a, T b) { return wide(a) < wide(b) || (is_nan(b) && !is_nan(a)); }

inline int64 least(int64 a, int64 b) { return a < b ? a : b; }

inline void iota(const Walk<1>& walk, int64 task) { locate(walk, task, walk.rank).item<int64>(0) = task; }

// Views: x, indices. Numbers: x's stride along the axis.
template <class T>
void gather(const Walk<3>& walk, int64 task) {
    const auto here = locate(walk, task, walk.rank);
    here.item<T>(0) = here.item<T>(1, here.item<int64>(2) * walk.numbers[0]);
}

// Views: updates, a position in the stable order of the indices, that order, the indices.
// Numbers: how many indices there are, and the result's and the updates' strides along the axis.
// The task of the first of several equal indices adds all their updates, so the order of adding is fixed.
template <class T>
void scatter_add(const Walk<5>& walk, int64 task) {
    const auto here = locate(walk, task, walk.rank);
    const int64 *order = &here.item<int64>(3), *indices = &here.item<int64>(4);
    int64 position = &here.item<int64>(2) - order;
    const int64 index = indices[order[position]];
    if (position && indices[order[position - 1]] == index) return;
    T& place = here.item<T>(0, index * walk.numbers[1]);
    T total = place;
    for (; position < walk.numbers[0] && indices[order[position]] == index; ++position)
        total = op::add(total, here.item<T>(1, order[position] * walk.numbers[2]));
    place = total;
}

// Views: x, and in later passes the positions that the last one chose. Each task looks at one share of a line.
// Numbers: candidates in a line, shares of a line, x's stride along it, whether this is a later pass.
template <class T, bool LARGEST>
void arg_reduce(const Walk<3>& walk, int64 task) {
    const int64 count = walk.numbers[0], shares = walk.numbers[1], share = task % shares;
    const auto line = locate(walk, task / shares, walk.rank);
    int64 best = -1;
    T extreme{};
    for (int64 candidate = share; candidate < count; candidate += shares) {
        const int64 position = walk.numbers[3] ? line.item<int64>(2, 8 * candidate) : candidate;
        const T x = line.item<T>(1, position * walk.numbers[2]);
        const bool is_tie = is_nan(x) ? is_nan(extreme) : wide(x) == wide(extreme);
        const bool is_past = is_nan(x) || (LARGEST ? wide(x) > wide(extreme) : wide(x) < wide(extreme));
        if (best < 0 || (is_tie ? position < best : is_past)) best = position, extreme = x;
    }
    line.item<int64>(0, 8 * share) = best;
}

// Views: x, and for each run of a line the scan's value at its end. Each task scans one run.
// Numbers: a line's length, a run's length, the result's and x's strides along the line.
// With TOTALS, only a run's own total is written.
template <class T, Combine<T> COMBINE, bool TOTALS>
void scan(const Walk<3>& walk, int64 task) {
    const int64 length = walk.numbers[0], span = walk.numbers[1], runs = (length + span - 1) / span, run = task % runs;
    const auto line = locate(walk, task / runs, walk.rank);
    const int64 start = run * span, stop = least(start + span, length);
    T total = line.item<T>(1, start * walk.numbers[3]);
    if (!TOTALS && run) total = COMBINE(line.item<T>(2, (run - 1) * sizeof(T)), total);
    for (int64 position = start; position < stop; ++position) {
        if (position > start) total = COMBINE(total, line.item<T>(1, position * walk.numbers[3]));
        if (!TOTALS) line.item<T>(0, position * walk.numbers[2]) = total;
    }
    if (TOTALS) line.item<T>(0, run * sizeof(T)) = total;
}

// Views: the mask, flat. Numbers: its size, a run's length. Each task counts one run.
inline void count_true(const Walk<2>& walk, int64 task) {
    const auto here = locate(walk, task, walk.rank);
    const int64 start = task * walk.numbers[1], stop = least(start + walk.numbers[1], walk.numbers[0]);
    int64 count = 0;
    for (int64 position = start; position < stop; ++position) count += here.item<bool>(1, position);
    here.item<int64>(0) = count;
}

// Views: the mask, flat; the running sum of the runs' counts; the mask's shape.
// Numbers: the mask's size, a run's length, the mask's rank, the result's strides between elements and between axes.
inline void coordinates(const Walk<4>& walk, int64 task) {
    const auto here = locate(walk, task, walk.rank);
    const int64 start = task * walk.numbers[1], stop = least(start + walk.numbers[1], walk.numbers[0]);
    int64 found = task ? here.item<int64>(2, -8) : 0;
    for (int64 position = start; position < stop; ++position) {
        if (!here.item<bool>(1, position)) continue;
        for (int64 axis = walk.numbers[2] - 1, rest = position; axis >= 0; --axis) {
            const int64 size = here.item<int64>(3, 8 * axis), outer = axis ? rest / size : 0;
            here.item<int64>(0, found * walk.numbers[3] + axis * walk.numbers[4]) = rest - outer * size;
            rest = outer;
        }
        ++found;
    }
}

// One pass of a stable merge sort of positions. Each task finds by bisection where one element goes.
// Views: x, the order so far. Numbers: a line's length, the length of the sorted runs, x's stride along the line.
template <class T, bool DESCENDING>
void merge(const Walk<3>& walk, int64 task) {
    const int64 length = walk.numbers[0], width = walk.numbers[1], slot = task % length;
    const auto line = locate(walk, task / length, walk.rank);
    const auto position = [&](int64 at) { return width == 1 ? at : line.item<int64>(2, 8 * at); };
    const auto key = [&](int64 at) { return line.item<T>(1, position(at) * walk.numbers[2]); };
    const auto precedes = [](T a, T b) { return DESCENDING ? before(b, a) : before(a, b); };
    const bool is_second = slot & width;
    const int64 pair = slot & ~(2 * width - 1), other = is_second ? pair : least(pair + width, length);
    const T own = key(slot);
    int64 low = other, high = least(other + width, length);
    while (low < high) {
        const int64 middle = (low + high) / 2;
        if (is_second ? !precedes(own, key(middle)) : precedes(key(middle), own)) low = middle + 1;
        else high = middle;
    }
    line.item<int64>(0, 8 * (pair + (slot & (width - 1)) + low - other)) = position(slot);
}

// Views: what is ordered, the values. Numbers: the length and stride of what is ordered, whether the side is right.
template <class T>
void searchsorted(const Walk<3>& walk, int64 task) {
    const auto here = locate(walk, task, walk.rank);
    const T value = here.item<T>(2);
    int64 low = 0, high = walk.numbers[0];
    while (low < high) {
        const int64 middle = (low + high) / 2;
        const T met = here.item<T>(1, middle * walk.numbers[1]);
        if (walk.numbers[2] ? !before(value, met) : before(met, value)) low = middle + 1;
        else high = middle;
    }
    here.item<int64>(0) = low;
}

// Views: a, b. Numbers: the inner size, and a's and b's strides along it. The sum is kept in an A.
template <class T, class A>
void matmul(const Walk<3>& walk, int64 task) {
    const auto here = locate(walk, task, walk.rank);
    A total{};
    for (int64 k = 0; k < walk.numbers[0]; ++k) {
        const A a = cast<A>(here.item<T>(1, k * walk.numbers[1])), b = cast<A>(here.item<T>(2, k * walk.numbers[2]));
        total = op::add(total, op::multiply(a, b));
    }
    here.item<T>(0) = cast<T>(total);
}
