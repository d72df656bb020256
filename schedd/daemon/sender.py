"""Send batches of requests concurrently, and abort a batch when the server keeps failing."""

import math
from collections.abc import Awaitable, Callable, Sequence

import trio

from schedd.daemon.events import EventLogger
from schedd.resource_manager import FailureSource, RequestFailure

type SendResult = RequestFailure | None
"""None means success."""

NOT_SENT = RequestFailure(FailureSource.SERVER, "the request was not sent")

_SERVER_FAILURE_WEIGHTS = {FailureSource.SERVER: 1, FailureSource.NO_ANSWER: 8, FailureSource.CREDENTIALS: 8}
_MAX_FAILURE_WEIGHT = 8
"""A batch is aborted when the weights of its failures since the last success add up to this."""


def is_server_failure(result: SendResult) -> bool:
    """Return whether `result` is a failure of the server or the connection, and not of one job or node."""
    return result is not None and result.source in _SERVER_FAILURE_WEIGHTS


def get_failure_fields(failure: RequestFailure) -> dict[str, object]:
    """Return the log fields of `failure`."""
    return {"party": failure.source.value, "code": failure.code, "problem": failure.message}


class BatchSender:
    def __init__(self, event_logger: EventLogger, concurrency: int) -> None:
        self.is_closing = False
        """Once set, requests in flight complete and no further request is sent."""
        self._event_logger = event_logger
        self._concurrency = concurrency

    async def send_batch[Item](
        self,
        request_type: str,
        items: Sequence[Item],
        send_request: Callable[[Item], Awaitable[SendResult]],
        deadline: float = math.inf,
    ) -> list[SendResult]:
        """Call `send_request` on `items` in order until `deadline` on trio's clock. Return one result per item."""
        results: list[SendResult] = [NOT_SENT] * len(items)
        remaining_items = enumerate(items)
        failure_weight = 0

        async def send_remaining() -> None:
            nonlocal failure_weight
            for index, item in remaining_items:
                if self.is_closing or failure_weight >= _MAX_FAILURE_WEIGHT or trio.current_time() > deadline:
                    return
                results[index] = failure = await send_request(item)
                failure_weight = failure_weight + _SERVER_FAILURE_WEIGHTS.get(failure.source, 0) if failure else 0

        if items:
            async with trio.open_nursery() as nursery:
                for _ in range(min(self._concurrency, len(items))):
                    nursery.start_soon(send_remaining)
            self.log_failures(request_type, results)
        return results

    def log_failures(self, request_type: str, results: Sequence[SendResult]) -> None:
        """Count the failures in `results`, and log when server failures of `request_type` begin or end."""
        event_logger, condition = self._event_logger, f"{request_type} requests"
        failures = [result for result in results if result is not None and result is not NOT_SENT]
        event_logger.failure_counts.update(failure.source for failure in failures)
        server_failures = [failure for failure in failures if is_server_failure(failure)]
        for failure in server_failures:
            if event_logger.begin_condition(condition, (failure.source, failure.code)):
                event_logger.error("requests_failing", request=request_type, **get_failure_fields(failure))
        if not server_failures and None in results and event_logger.end_condition(condition):
            event_logger.info("requests_recovered", request=request_type)
