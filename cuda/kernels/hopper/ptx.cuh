// Hopper's barriers, tensor copies (TMA) and clusters. Shared memory goes by 32-bit address.
#pragma once

#include <cuda.h>
#include <stdint.h>

#include "kernels/common/launch.cuh"

DEVICE void barrier_init(uint32_t barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}

// Returns once the phase of this parity is complete; at first, that is so for parity 1.
DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

DEVICE void barrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_arrive_in_block(uint32_t barrier, uint32_t cluster_rank) {
    asm volatile("{ .reg .b32 remote;\n"
                 "mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
                 "r"(cluster_rank)
                 : "memory");
}

DEVICE void barrier_arrive_expecting(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// Orders no memory access, which spares a fence that waits for every store in flight.
DEVICE void cluster_meet() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// By all threads, once one has initialized the block's barriers.
DEVICE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncthreads();
    cluster_meet();
}

// By whole warps.
DEVICE void cluster_sync() {
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Four floats at this address in another block of the cluster.
DEVICE float4 load_from_block(uint32_t address, uint32_t cluster_rank) {
    float4 four;
    asm volatile("{ .reg .b32 remote;\n"
                 "mapa.shared::cluster.u32 remote, %4, %5;\n"
                 "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
                 : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
                 : "r"(address), "r"(cluster_rank)
                 : "memory");
    return four;
}

DEVICE uint32_t address_in_block(uint32_t address, uint32_t cluster_rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(cluster_rank));
    return address;
}

// Stores in another block, whose barrier counts the bytes. Both addresses are address_in_block's.
DEVICE void send_to_block(uint32_t address, uint4 words, uint32_t barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
                 " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
                 "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(barrier)
                 : "memory");
}

DEVICE uint32_t or_over_warp(uint32_t bits) {
    asm volatile("redux.sync.or.b32 %0, %0, 0xffffffff;" : "+r"(bits));
    return bits;
}

DEVICE int sum_over_warp(int value) {
    asm volatile("redux.sync.add.s32 %0, %0, 0xffffffff;" : "+r"(value));
    return value;
}

// True in one lane of a whole warp. The compiler then knows that one thread issues the copies.
DEVICE bool is_elected() {
    uint32_t elected;
    asm volatile(
        "{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.u32 %0, 1, 0, chosen; }"
        : "=r"(elected));
    return elected;
}

// For the one set of warps in a block that needs it.
template <int THREADS>
DEVICE void sync_threads() {
    asm volatile("barrier.sync 1, %0;" ::"n"(THREADS) : "memory");
}

DEVICE void prefetch_tensor_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE void tma_prefetch(const CUtensorMap &map, int x, int y) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x),
                 "r"(y)
                 : "memory");
}

DEVICE void tma_load(uint32_t destination, const CUtensorMap &map, int x, int y, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(destination),
                 "l"(&map), "r"(x), "r"(y), "r"(barrier)
                 : "memory");
}

// The same, to the same addresses in each block of the cluster that has a bit in `blocks`.
DEVICE void tma_multicast(uint32_t destination, const CUtensorMap &map, int x, int y,
                          uint32_t barrier, uint16_t blocks) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
                 "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(blocks)
                 : "memory");
}

// Lets a later tensor copy see this thread's writes to shared memory.
DEVICE void publish_to_tma() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void tma_store(const CUtensorMap &map, int x, int y, uint32_t source) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(x), "r"(y), "r"(source)
                 : "memory");
}

// The same, but added to what is there, in the map's dtype.
DEVICE void tma_add(const CUtensorMap &map, int x, int y, uint32_t source) {
    asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group"
                 " [%0, {%1, %2}], [%3];\n"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(x), "r"(y), "r"(source)
                 : "memory");
}

// Counts as a store in the wait below.
DEVICE void tma_store_nothing() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's stores have yet to read their source.
template <int PENDING>
DEVICE void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Four 8 x 8 matrices of 16-bit values in the MMA's layout; lane l names row l % 8 of matrix l / 8.
DEVICE void store_matrices(uint32_t row_address, const uint32_t (&pairs)[4]) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
        "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
        : "memory");
}

template <int REGISTERS>
DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
