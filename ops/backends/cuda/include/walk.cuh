// How a thread finds its elements. Every kernel takes one Walk, which launch.py packs, and does one task a thread.
//
// The threads of a launch never wait for one another, and no two write to one place, so no result depends on
// the order in which they run.

struct View {
    int64 start;  // an address, or the first value of a position
    int64 strides[MOST_AXES];  // in bytes; 0 along an axis that is broadcast
};

template <int N, int NUMBERS = 6>
struct Walk {
    int64 tasks, rank, shape[MOST_AXES];
    int64 numbers[NUMBERS];  // Each kernel says what they mean.
    View views[N];
};

// What is at an address. Told that it is in global memory, the compiler need not look up the space at every access.
// Only packs are moved this way: given such an access in a loop over a line, NVRTC 12.9 can run for ever.
template <class T>
T& global(int64 address) { return *static_cast<T*>(__cvta_global_to_generic(address)); }

// One place in each view.
template <int N>
struct Cursor {
    int64 at[N];

    template <class T>
    T& item(int view, int64 offset = 0) const { return *reinterpret_cast<T*>(at[view] + offset); }
};

// The cursor moved to the element that is number `index`, in row-major order, over the axes from `first` up to `stop`.
template <int N, int NUMBERS>
Cursor<N> moved(const Walk<N, NUMBERS>& walk, Cursor<N> cursor, int64 index, int first, int stop) {
#pragma unroll 1
    for (int axis = stop - 1; axis >= first; --axis) {
        const int64 outer = axis == first ? 0 : index / walk.shape[axis];
        const int64 position = index - outer * walk.shape[axis];
#pragma unroll
        for (int view = 0; view < N; ++view) cursor.at[view] += position * walk.views[view].strides[axis];
        index = outer;
    }
    return cursor;
}

template <int N, int NUMBERS>
Cursor<N> locate(const Walk<N, NUMBERS>& walk, int64 index, int stop) {
    Cursor<N> origin;
#pragma unroll
    for (int view = 0; view < N; ++view) origin.at[view] = walk.views[view].start;
    return moved(walk, origin, index, 0, stop);
}

// Neighbours along the last axis, which one instruction moves if they are contiguous and aligned.
template <class T, int LANES>
struct alignas(sizeof(T) * LANES) Pack {
    T lanes[LANES];

    static bool is_whole(int64 at, int64 stride, int64 count) {
        return count >= LANES && stride == sizeof(T) && at % sizeof(Pack) == 0;
    }

    static Pack load(int64 row, int64 stride, int64 start, int64 count) {
        const int64 at = row + start * stride;
        if (is_whole(at, stride, count)) return global<Pack>(at);
        Pack pack;
        pack.lanes[0] = global<T>(at);
#pragma unroll
        for (int lane = 1; lane < LANES; ++lane)
            pack.lanes[lane] = stride && lane < count ? global<T>(at + lane * stride) : pack.lanes[0];
        return pack;
    }

    void store(int64 row, int64 stride, int64 start, int64 count) const {
        const int64 at = row + start * stride;
        if (is_whole(at, stride, count)) {
            global<Pack>(at) = *this;
            return;
        }
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane)
            if (lane < count) global<T>(at + lane * stride) = lanes[lane];
    }
};
