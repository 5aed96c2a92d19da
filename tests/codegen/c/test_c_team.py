"""Threads that take over each other's tasks do each exactly once."""

import ctypes

import pytest

from nox.codegen.c import toolchain
from nox.runtime import cache

SOURCE = """
int omp_get_thread_num(void), omp_get_num_threads(void), usleep(unsigned);

/* Thread 0 waits for all others. Returns how many tasks it did, or -1 if some task was not done once in each round. */
int deal(int threads, int count) {
    nox_meeting meeting;
    int done[1000] = {0}, own = 0, finished = 0, is_wrong = 0;
    nox_open_meeting(&meeting, threads);
#pragma omp parallel num_threads(threads) reduction(| : is_wrong)
    for (int round = 1; round <= 5; round++) {
        const nox_team team = {omp_get_thread_num(), omp_get_num_threads(), 0, 0, &meeting};
        nox_tasks share = nox_deal(team, count, INT32_MAX);
        nox_barrier(team);
        while (nox_next(&share)) {
            while (team.id == 0 && __atomic_load_n(&finished, __ATOMIC_RELAXED) < round * (team.size - 1)) usleep(50);
            for (int64_t task = share.begin; task < share.end; task++) done[task]++;
            if (team.id == 0) own += share.end - share.begin;
        }
        if (team.id > 0) __atomic_add_fetch(&finished, 1, __ATOMIC_RELAXED);
        nox_barrier(team);
        for (int task = 0; task < count; task++) is_wrong |= done[task] != round;
    }
    return is_wrong ? -1 : own;
}
"""


@pytest.mark.parametrize("threads", [2, 3, 70])
def test_each_task_is_done_once_and_a_slow_thread_does_fewer(threads):
    image, _ = toolchain.build_library([], SOURCE, toolchain.architectures([])[0])
    deal = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int)(("deal", cache.load_library(image)))
    assert all(deal(threads, count) >= 0 for count in (0, 1, threads, threads + 1))
    assert 0 <= deal(threads, 980) <= 5 * (980 // threads // 3 + 1)
