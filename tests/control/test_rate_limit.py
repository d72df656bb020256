import pytest
import trio

from schedd.control.rate_limit import CpuRateLimiter


@pytest.mark.parametrize(("iterating", "expected_times"), [(False, [0, 1, 2]), (True, [0, 4, 8])])
async def test_burst_is_disabled_during_an_iteration(autojump_clock, iterating, expected_times):
    limiter, times = CpuRateLimiter(cpu_share=0.25, burst_seconds=10, is_iterating=lambda: iterating), []
    for _ in range(3):
        async with limiter.acquire("caller"):
            times.append(trio.current_time())
            await trio.sleep(1)
            limiter.charge_seconds(1)
    assert times == expected_times
