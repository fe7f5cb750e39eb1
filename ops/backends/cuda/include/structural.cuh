// The tasks of the primitives that no fused kernel holds. View 0 is always the result.

// The order of sorting, in which NaN is last.
template <class T> bool before(T a, T b) { return wide(a) < wide(b) || (is_nan(b) && !is_nan(a)); }

inline int64 least(int64 a, int64 b) { return a < b ? a : b; }

// Views: x, indices. Numbers: x's stride along the axis.
template <class T>
void gather(const Walk<3>& walk, int64 task) {
    const auto here = locate(walk, task, walk.rank);
    here.item<T>(0) = here.item<T>(1, here.item<int64>(2) * walk.numbers[0]);
}

enum class Update { add, multiply, maximum, minimum, replace };

template <Update HOW, class T>
T updated(T old, T update) {
    if constexpr (HOW == Update::add) return op::add(old, update);
    else if constexpr (HOW == Update::multiply) return op::multiply(old, update);
    else if constexpr (HOW == Update::maximum) return op::maximum(old, update);
    else if constexpr (HOW == Update::minimum) return op::minimum(old, update);
    else return update;
}

// Views: updates, a position in the stable order of the indices, that order, the indices.
// Numbers: how many indices there are, and the result's and the updates' strides along the axis.
// The task of the first of several equal indices applies all their updates, so their order is fixed.
template <class T, Update HOW>
void scatter(const Walk<5>& walk, int64 task) {
    const auto here = locate(walk, task, walk.rank);
    const int64 *order = &here.item<int64>(3), *indices = &here.item<int64>(4);
    int64 position = &here.item<int64>(2) - order;
    const int64 index = indices[order[position]];
    if (position && indices[order[position - 1]] == index) return;
    T& place = here.item<T>(0, index * walk.numbers[1]);
    T total = place;
    for (; position < walk.numbers[0] && indices[order[position]] == index; ++position)
        total = updated<HOW>(total, here.item<T>(1, order[position] * walk.numbers[2]));
    place = total;
}

// Views: a vector of counts, and the running sum at the end of each run. Each task sums one run.
// Numbers: the vector's length, a run's length. With TOTALS, only a run's own total is written.
template <bool TOTALS>
void running_sum(const Walk<3>& walk, int64 task) {
    const auto line = locate(walk, 0, walk.rank);
    const int64 start = task * walk.numbers[1], stop = least(start + walk.numbers[1], walk.numbers[0]);
    int64 total = !TOTALS && task ? line.item<int64>(2, 8 * (task - 1)) : 0;
    for (int64 position = start; position < stop; ++position) {
        total += line.item<int64>(1, 8 * position);
        if (!TOTALS) line.item<int64>(0, 8 * position) = total;
    }
    if (TOTALS) line.item<int64>(0, 8 * task) = total;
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

// Views: a row of boxes, the threshold. Numbers: how many boxes a row has, and how many may be kept.
// The result starts as what is eligible. Each task does one row.
inline void suppress(const Walk<3>& walk, int64 task) {
    const auto row = locate(walk, task, walk.rank);
    const auto corner = [&](int64 box, int which) { return row.item<float32>(1, 16 * box + 4 * which); };
    const auto side = [&](int64 a, int64 b, int axis) {
        const float32 upper = op::minimum(corner(a, axis + 2), corner(b, axis + 2));
        return op::subtract(upper, op::maximum(corner(a, axis), corner(b, axis)));
    };
    const auto area = [&](int64 a, int64 b) { return op::multiply(side(a, b, 0), side(a, b, 1)); };
    for (int64 box = 0, kept = 0; box < walk.numbers[0]; ++box) {
        if (!row.item<bool>(0, box)) continue;
        row.item<bool>(0, box) = kept++ < walk.numbers[1];
        for (int64 later = box + 1; later < walk.numbers[0] && kept < walk.numbers[1]; ++later) {
            if (!(wide(side(box, later, 0)) > 0 && wide(side(box, later, 1)) > 0)) continue;
            const float32 shared = area(box, later), both = op::add(area(box, box), area(later, later));
            if (wide(op::divide(shared, op::subtract(both, shared))) > wide(row.item<float32>(2)))
                row.item<bool>(0, later) = false;
        }
    }
}

// Views: a row of features, a root, the splits, the thresholds. Each task takes one row down one tree.
inline void descend(const Walk<5>& walk, int64 task) {
    const auto here = locate(walk, task, walk.rank);
    int64 node = here.item<int32>(2);
    while (node >= 0) {
        const float64 feature = here.item<float64>(1, int64(8) * here.item<int32>(3, 12 * node));
        node = here.item<int32>(3, 12 * node + (wide(feature) >= wide(here.item<float64>(4, 8 * node)) ? 8 : 4));
    }
    here.item<int32>(0) = int32(~node);
}

template <class T>
T multiply_add(T a, T b, T c) {
    if constexpr (is_float<T>) return op::fma(a, b, c);
    else return op::add(op::multiply(a, b), c);
}

// Views: a, b. Numbers: the inner size, and a's and b's strides along it. The order is that of ir/orders.py.
template <class A, class B, class R>
void matmul(const Walk<3>& walk, int64 task) {
    const auto here = locate(walk, task, walk.rank);
    R total{}, run{};
    for (int64 k = 0; k < walk.numbers[0]; ++k) {
        const R a = cast<R>(here.item<A>(1, k * walk.numbers[1])), b = cast<R>(here.item<B>(2, k * walk.numbers[2]));
        run = multiply_add(a, b, run);
        if (k % RUN == RUN - 1) total = op::add(total, run), run = R{};
    }
    here.item<R>(0) = op::add(total, run);
}
