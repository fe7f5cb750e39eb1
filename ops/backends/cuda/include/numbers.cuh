// The dtypes, and the conversions between them.
//
// A float is held as its bits. A GPU's arithmetic forgets the sign and payload of a NaN, which the
// reference back end keeps, so every NaN that is stored is put together here from integers.

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;

template <class B, class W, int F>
struct Float {
    using Bits = B;
    using Wide = W;  // what its arithmetic is done in
    static constexpr int FRACTION = F;
    static constexpr B SIGN = B(1) << (8 * sizeof(B) - 1);
    static constexpr B MAGNITUDE = SIGN - 1;
    static constexpr B INFINITE = MAGNITUDE >> F << F;
    static constexpr B QUIET = B(1) << (F - 1);
    B bits;
};
using float16 = Float<uint16, float, 10>;
using bfloat16 = Float<uint16, float, 7>;
using float32 = Float<uint32, float, 23>;
using float64 = Float<uint64, double, 52>;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_float = false;
template <class B, class W, int F> constexpr bool is_float<Float<B, W, F>> = true;
template <class T> constexpr bool is_signed = T(-1) < T(0);

#ifdef __CUDACC_RTC__
inline float half_to_float(uint16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
inline uint16 to_half(float x) { uint16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
inline uint16 to_half(double x) { uint16 y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(x)); return y; }
#endif

template <class T>
bool is_nan(T x) {
    if constexpr (is_float<T>) return (x.bits & T::MAGNITUDE) > T::INFINITE;
    else return false;
}

// The number, in a type that C++ can compute with.
template <class T>
auto wide(T x) {
    if constexpr (same<T, float16>) return half_to_float(x.bits);
    else if constexpr (same<T, bfloat16>) return __uint_as_float(uint32(x.bits) << 16);
    else if constexpr (same<T, float32>) return __uint_as_float(x.bits);
    else if constexpr (same<T, float64>) return __longlong_as_double(int64(x.bits));
    else return x;
}

// Rounding to odd keeps a trace of what was dropped, so that a second rounding comes out right.
inline float to_odd_float(double x) {
    const float near = float(x);
    const uint32 toward_zero = __float_as_uint(near) - (fabs(double(near)) > fabs(x));
    return __uint_as_float(toward_zero | (double(near) != x));
}

template <class T>
double to_odd_double(T x) {
    if constexpr (sizeof(T) == 8) {
        const bool is_long = x >= T(1) << 53 || (is_signed<T> && int64(x) <= -(1LL << 53));
        if (is_long) x = (x & ~T(0x7FF)) | ((x & 0x7FF) ? 0x800 : 0);
    }
    return double(x);
}

// A float or double that is not NaN, rounded once to nearest even.
template <class T, class W>
T rounded(W x) {
    if constexpr (same<T, float16>) return {to_half(x)};
    else if constexpr (same<T, float32>) return {__float_as_uint(float(x))};
    else if constexpr (same<T, float64>) return {uint64(__double_as_longlong(double(x)))};
    else if constexpr (same<W, double>) return rounded<T>(to_odd_float(x));
    else {
        const uint32 bits = __float_as_uint(x);
        return {uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
    }
}

// A NaN after a pass through arithmetic. bfloat16's keeps only its sign.
template <class T>
T quieted(T x) {
    const typename T::Bits kept = same<T, bfloat16> ? x.bits & T::SIGN : x.bits;
    return {typename T::Bits(kept | T::INFINITE | T::QUIET)};
}

// The result of arithmetic on a and b. A NaN is x86-64's: the first among the operands, or else the negative one.
template <class T, class W>
T result_of(W result, T a, T b) {
    return result == result ? rounded<T>(result) : quieted(is_nan(a) ? a : is_nan(b) ? b : T{T::SIGN});
}

template <class T, class S>
T converted_nan(S x) {
    const uint64 fraction = uint64(x.bits & S::MAGNITUDE & ~S::INFINITE) << (52 - S::FRACTION) >> (52 - T::FRACTION);
    const T nan{typename T::Bits((x.bits & S::SIGN ? T::SIGN : 0) | T::INFINITE | fraction)};
    if constexpr (same<S, bfloat16> && same<T, float32>) return nan;
    else if constexpr (same<T, float16>) return quieted(T{uint16(nan.bits | (fraction == 0))});  // as NumPy does
    else return quieted(nan);
}

// Toward zero, by way of int32 or int64. NaN, and what does not fit those, become their lowest value.
template <class T, class W>
T truncated(W x) {
    if constexpr (sizeof(T) == 8 || same<T, uint32>) {
        const W edge = W(9223372036854775808.0);
        if (same<T, uint64> && x >= edge) return T(uint64(truncated<int64>(x - edge)) ^ 1ULL << 63);
        return T(int64(fabs(x) < edge ? x : -edge));
    } else {
        const W edge = W(2147483648.0);
        return T(int32(fabs(x) < edge ? x : -edge));
    }
}

template <class T, class S>
T bitcast(S x) {
    if constexpr (is_float<T>) return {typename T::Bits(x)};
    else return T(x.bits);
}

template <class T, class S>
T cast(S x) {
    if constexpr (same<T, S>) return x;
    else if constexpr (same<T, bool>) return wide(x) != 0;
    else if constexpr (is_float<S> && is_float<T>) return is_nan(x) ? converted_nan<T>(x) : rounded<T>(wide(x));
    else if constexpr (is_float<S>) return truncated<T>(wide(x));
    else if constexpr (same<T, bfloat16>) return rounded<T>(to_odd_double(x));
    else if constexpr (is_float<T>) return rounded<T>(typename T::Wide(x));
    else return T(x);
}
