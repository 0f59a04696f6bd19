/* Kernels for the emulator's own tests. Each does the right thing unless `p.flawed` is set. */

struct specimen {
    const unsigned *from;
    unsigned *to;
    long long count, flawed;
};

constexpr unsigned THREADS = 256;

HO_KERNEL(specimen_copy, specimen, 1) {
    const long long i = blockIdx.x * THREADS + threadIdx.x;
    if (i < p.count) {
        p.to[i] = p.from[i + p.flawed];
    }
}

HO_KERNEL(specimen_vector_load, specimen, 1) {
    *(uint4 *)p.to = *(const uint4 *)(p.from + p.flawed);
}

HO_KERNEL(specimen_shared_overflow, specimen, 1) {
    __shared__ unsigned words[THREADS];
    words[threadIdx.x + p.flawed] = 0;
    __syncthreads();
    p.to[threadIdx.x] = words[threadIdx.x];
}

HO_KERNEL(specimen_divergent_barrier, specimen, 1) {
    if (threadIdx.x >= HO_WARP * p.flawed) {
        __syncthreads();
    }
}

HO_KERNEL(specimen_divergent_shuffle, specimen, 1) {
    if (threadIdx.x >= p.flawed) {
        HO_SHUFFLE_XOR(0, 1);
    }
}

/* Sums each block's words. The flaw is a missing barrier. */
HO_KERNEL(specimen_sum, specimen, 1) {
    __shared__ unsigned partials[THREADS / 32];
    unsigned sum = p.from[blockIdx.x * THREADS + threadIdx.x];
    for (int distance = HO_WARP / 2; distance; distance /= 2) {
        sum += HO_SHUFFLE_XOR(sum, distance);
    }
    partials[threadIdx.x / HO_WARP] = sum;
    if (!p.flawed) {
        __syncthreads();
    }
    if (threadIdx.x == 0) {
        p.to[blockIdx.x] = 0;
        for (unsigned warp = 0; warp < THREADS / HO_WARP; warp++) {
            p.to[blockIdx.x] += partials[warp];
        }
    }
}

/* Each thread gets the number of its warp's last. */
HO_KERNEL(specimen_last_lane, specimen, 1) {
    p.to[threadIdx.x] = HO_SHUFFLE_XOR(threadIdx.x, ~threadIdx.x % HO_WARP);
}

/* A race: what remains is the index of the thread that ran last. */
HO_KERNEL(specimen_last_thread, specimen, 1) { *p.to = blockIdx.x * THREADS + threadIdx.x; }

/* For the count of sectors. A thread copies a word from `p.flawed` times as far along. */
HO_KERNEL(specimen_strided, specimen, 1) {
    const long long i = blockIdx.x * THREADS + threadIdx.x;
    p.to[i] = p.from[i * p.flawed % p.count];
}

/* A quarter of the threads each update a vector in place, `p.flawed` times. */
HO_KERNEL(specimen_passes, specimen, 1) {
    uint4 *const place = (uint4 *)p.to + (size_t)blockIdx.x * (THREADS / 4) + threadIdx.x;
    for (long long pass = 0; threadIdx.x < THREADS / 4 && pass < p.flawed; pass++) {
        const uint4 vector = *place;
        *place = uint4{vector.y, vector.z, vector.w, vector.x};
    }
}

/* Every warp reads the same 32 words. */
HO_KERNEL(specimen_table, specimen, 1) {
    p.to[blockIdx.x * THREADS + threadIdx.x] = p.from[threadIdx.x % 32];
}
