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

// Interleaved running totals, of which the upper half is added to the lower, and so on.
template <int TOTALS>
struct Sum {
    double totals[TOTALS] = {};

    template <class T> void add(T x, int64 position) { totals[position % TOTALS] += wide(x); }

    float64 result() {
        for (int half = TOTALS / 2; half; half /= 2)
            for (int lane = 0; lane < half; ++lane) totals[lane] += totals[lane + half];
        return with_one_nan(rounded<float64>(totals[0]));
    }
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
