// One function for each exact primitive, named after it. Each is defined for every input, a zero divisor too.

// Signed overflow is undefined in C++, so integers are computed unsigned, and at least as wide as an int.
template <class T>
auto wrapping(T x) {
    if constexpr (sizeof(T) == 8) return uint64(x);
    else return uint32(x);
}

// maximum, minimum and sign hand on an operand. The reference takes a bfloat16 through float32, which changes a NaN.
template <class T>
T handed_on(T x) {
    if constexpr (same<T, bfloat16>) return is_nan(x) ? quieted(x) : x;
    else return x;
}

namespace op {

template <class T> T select(bool condition, T a, T b) { return condition ? a : b; }

#define ARITHMETIC(name, sign, on_bools)                                        \
    template <class T>                                                          \
    T name(T a, T b) {                                                          \
        if constexpr (is_float<T>) return result_of(wide(a) sign wide(b), a, b); \
        else if constexpr (same<T, bool>) return a on_bools b;                  \
        else return T(wrapping(a) sign wrapping(b));                            \
    }
ARITHMETIC(add, +, ||)
ARITHMETIC(subtract, -, !=)
ARITHMETIC(multiply, *, &&)

template <class T>
T fma(T a, T b, T c) {
    if constexpr (same<T, float32>) return result_of(::fmaf(wide(a), wide(b), wide(c)), a, is_nan(b) ? b : c);
    else return result_of(::fma(wide(a), wide(b), wide(c)), a, is_nan(b) ? b : c);
}

template <class T> T divide(T a, T b) { return result_of(wide(a) / wide(b), a, b); }

template <class T>
T negative(T a) {
    if constexpr (is_float<T>) return {typename T::Bits(a.bits ^ T::SIGN)};
    else return T(0 - wrapping(a));
}

template <class T>
T absolute(T a) {
    if constexpr (is_float<T>) return {typename T::Bits(a.bits & T::MAGNITUDE)};
    else return a > 0 ? a : is_signed<T> ? negative(a) : a;
}

template <class T>
T fmod(T a, T b) {
    if constexpr (is_float<T>) return result_of(::fmod(wide(a), wide(b)), a, b);
    else return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}

// These three are for integers. The renderer writes out their definitions for floats, and those of the other functions.
template <class T>
T remainder(T a, T b) {
    const T rest = fmod(a, b);
    return rest != 0 && (rest > 0) != (b > 0) ? T(rest + b) : rest;
}

template <class T>
T floor_divide(T a, T b) {
    if (b == 0) return 0;
    if (is_signed<T> && b == T(-1)) return negative(a);
    return T(a / b - (a % b != 0 && (a > 0) != (b > 0)));
}

template <class T>
T power(T a, T b) {
    T product = 1;
    for (auto exponent = wrapping(b); exponent; exponent >>= 1, a = multiply(a, a))
        if (exponent & 1) product = multiply(product, a);
    return product;
}

// Of two zeros, NumPy's float16 loops keep the first and its wider ones the second.
template <class T>
T maximum(T a, T b) {
    return handed_on(is_nan(a) || (same<T, float16> ? wide(a) >= wide(b) : wide(a) > wide(b)) ? a : b);
}

template <class T>
T minimum(T a, T b) {
    return handed_on(is_nan(a) || (same<T, float16> ? wide(a) <= wide(b) : wide(a) < wide(b)) ? a : b);
}

template <class T>
T sign(T a) {
    return is_nan(a) ? handed_on(a) : cast<T>(int8(wide(a) > 0 ? 1 : wide(a) == 0 ? 0 : -1));
}

template <class T> T copysign(T a, T b) { return {typename T::Bits((a.bits & T::MAGNITUDE) | (b.bits & T::SIGN))}; }

#define OF_ONE(name) template <class T> T name(T a) { return result_of(::name(wide(a)), a, a); }
OF_ONE(floor) OF_ONE(ceil) OF_ONE(trunc) OF_ONE(rint) OF_ONE(sqrt)

template <class T> T bitwise_and(T a, T b) { return T(a & b); }
template <class T> T bitwise_or(T a, T b) { return T(a | b); }
template <class T> T bitwise_xor(T a, T b) { return T(a ^ b); }

template <class T>
T invert(T a) {
    if constexpr (same<T, bool>) return !a;
    else return T(~a);
}

// A shift past the width, or by a negative count, shifts everything out.
template <class T> T left_shift(T a, T b) { return uint64(b) < 8 * sizeof(T) ? T(wrapping(a) << b) : T(0); }

template <class T>
T right_shift(T a, T b) {
    return uint64(b) < 8 * sizeof(T) ? T(a >> b) : T(is_signed<T> && int64(a) < 0 ? -1 : 0);
}

template <class T> bool equal(T a, T b) { return wide(a) == wide(b); }
template <class T> bool not_equal(T a, T b) { return wide(a) != wide(b); }
template <class T> bool less(T a, T b) { return wide(a) < wide(b); }
template <class T> bool less_equal(T a, T b) { return wide(a) <= wide(b); }
template <class T> bool isnan(T a) { return is_nan(a); }

template <class T>
bool isinf(T a) {
    if constexpr (is_float<T>) return (a.bits & T::MAGNITUDE) == T::INFINITE;
    else return false;
}

template <class T> bool signbit(T a) { return a.bits & T::SIGN; }

}  // namespace op
