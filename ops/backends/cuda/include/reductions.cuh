// The running state of a reduction or a scan. `add` takes a line's elements in order, each with its position.

template <class T> using Combine = T (*)(T, T);

template <class T>
T with_one_nan(T x) {
    if constexpr (is_float<T>) return is_nan(x) ? T{T::INFINITE | T::QUIET} : x;
    else return x;
}

// -0.0 is less than 0.0.
template <class T, bool LARGEST>
T extreme(T a, T b) {
    if constexpr (is_float<T>)
        if (wide(a) == wide(b)) return {LARGEST ? a.bits & b.bits : a.bits | b.bits};
    return LARGEST ? op::maximum(a, b) : op::minimum(a, b);
}

template <class T, Combine<T> COMBINE>
struct Total {
    T total;

    void add(T x, int64) { total = COMBINE(total, x); }
    T result() const { return with_one_nan(total); }
};

// In the order of ir/orders.py. The totals of finished blocks wait for their partners on a stack.
struct Sum {
    double lanes[LANES] = {}, waiting[48];
    int top = 0;

    template <class T>
    void add(T x, int64 position) {
        lanes[position % LANES] += wide(x);
        if ((position + 1) % SUM_BLOCK) return;
        double node = block();
        for (int64 count = (position + 1) / SUM_BLOCK; count % 2 == 0; count /= 2) node = waiting[--top] + node;
        waiting[top++] = node;
        for (double& lane : lanes) lane = 0;
    }

    double block() {
        for (int step = 1; step < LANES; step *= 2)
            for (int lane = 0; lane < LANES; lane += 2 * step) lanes[lane] += lanes[lane + step];
        return lanes[0];
    }

    float64 result() {
        double node = block();
        while (top) node = waiting[--top] + node;
        return with_one_nan(rounded<float64>(node));
    }
};

struct SumInTurn {
    double total = 0;

    template <class T> void add(T x, int64) { total += wide(x); }
    float64 result() const { return with_one_nan(rounded<float64>(total)); }
};

// The first position of the extreme, or of a NaN.
template <class T, bool LARGEST>
struct PositionOf {
    T best{};
    int64 found = 0;

    void add(T x, int64 position) {
        const bool is_past = is_nan(x) || (LARGEST ? wide(x) > wide(best) : wide(x) < wide(best));
        if (!position || (is_past && !is_nan(best))) best = x, found = position;
    }

    int64 result() const { return found; }
};
