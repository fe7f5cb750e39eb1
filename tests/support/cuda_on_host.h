// What a generated kernel takes from CUDA, for a C++ compiler on the host. It includes nothing, to compile quickly.

#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)

struct Index { unsigned x; };
static thread_local Index blockIdx, threadIdx;

inline void* __cvta_global_to_generic(unsigned long x) { return reinterpret_cast<void*>(x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

// A GPU's conversions and functions give one NaN whatever went in, so these do too.
template <class W> W forgetful(W x) { return x == x ? x : W(__uint_as_float(0x7FFFFFFF)); }

inline float half_to_float(unsigned short x) { return forgetful(float(__builtin_bit_cast(_Float16, x))); }
template <class W>
unsigned short to_half(W x) { return x == x ? __builtin_bit_cast(unsigned short, _Float16(x)) : 0x7FFF; }

inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float fmaf(float x, float y, float z) { return forgetful(__builtin_fmaf(x, y, z)); }

#define ONE(name)                                                            \
    inline float name(float x) { return forgetful(__builtin_##name##f(x)); } \
    inline double name(double x) { return forgetful(__builtin_##name(x)); }
#define TWO(name)                                                                         \
    inline float name(float x, float y) { return forgetful(__builtin_##name##f(x, y)); } \
    inline double name(double x, double y) { return forgetful(__builtin_##name(x, y)); }
ONE(fabs) ONE(floor) ONE(ceil) ONE(trunc) ONE(rint) ONE(sqrt) TWO(fmod)

// The threads run backwards, so that one that counts on an earlier thread's work goes wrong.
#define LAUNCHER                                                                  \
    extern "C" const long argument_bytes = sizeof(Argument);                      \
    extern "C" void launch(unsigned blocks, unsigned threads, const void* walk) { \
        for (blockIdx.x = blocks; blockIdx.x--;)                                  \
            for (threadIdx.x = threads; threadIdx.x--;) run(*static_cast<const Argument*>(walk)); \
    }
