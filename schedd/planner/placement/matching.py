"""Combinatorial searches for a request whose chunks compete for the same hosts. Hosts and chunks are integers.

`match_hosts` is bipartite matching by augmenting paths, for tasks that each need a host of their own. It adds one task
at a time. If every host that suits the task's chunk is taken, it searches breadth-first for a chain of chunks in which
each gives up a host to the previous one, and the last takes a free host instead. For example, chunk 0 may use hosts A
or B and has A, while chunk 1 may use only A: chunk 0 moves to B, and chunk 1 gets A. If there is no such chain, no
matching exists.

`iterate_distributions` enumerates the choices for the backtracking search that is needed when tasks may share hosts.
"""

from collections import deque
from collections.abc import Iterator


def match_hosts(hosts_by_chunk: list[list[int]], task_counts: list[int]) -> list[list[int]] | None:
    """Choose `task_counts[i]` of `hosts_by_chunk[i]`, early ones first and no host twice. None if impossible."""
    chunk_by_host: dict[int, int] = {}
    unvisited_hosts = [iter(hosts) for hosts in hosts_by_chunk]  # A host that is taken never becomes free again.

    def add_task(first_chunk: int) -> bool:
        # By chunk that the search has reached: the host that it would give up, and the chunk that would get it.
        transfers: dict[int, tuple[int, int] | None] = {first_chunk: None}
        queue = deque([first_chunk])
        while queue:
            chunk = queue.popleft()
            free_host = next((host for host in unvisited_hosts[chunk] if host not in chunk_by_host), None)
            if free_host is not None:
                chunk_by_host[free_host] = chunk
                while (transfer := transfers[chunk]) is not None:
                    host, chunk = transfer
                    chunk_by_host[host] = chunk
                return True
            for host in hosts_by_chunk[chunk]:
                if chunk_by_host[host] not in transfers:
                    transfers[chunk_by_host[host]] = host, chunk
                    queue.append(chunk_by_host[host])
        return False

    for chunk, task_count in enumerate(task_counts):
        if task_count > len(hosts_by_chunk[chunk]) or not all(add_task(chunk) for _ in range(task_count)):
            return None
    return [[host for host in hosts if chunk_by_host.get(host) == chunk] for chunk, hosts in enumerate(hosts_by_chunk)]


def iterate_distributions(hosts: list[int], capacities: list[int], task_count: int) -> Iterator[list[tuple[int, int]]]:
    """Yield every list of (host, tasks) that puts `task_count` tasks on `hosts`, those that fill early hosts first."""

    def distribute_from(
        first_index: int, remaining_tasks: int, remaining_capacity: int
    ) -> Iterator[list[tuple[int, int]]]:
        if not remaining_tasks:
            yield []
            return
        for index in range(first_index, len(hosts)):
            if remaining_capacity < remaining_tasks:
                return
            remaining_capacity -= capacities[index]
            for count in range(min(capacities[index], remaining_tasks), 0, -1):
                for rest in distribute_from(index + 1, remaining_tasks - count, remaining_capacity):
                    yield [(hosts[index], count), *rest]

    return distribute_from(0, task_count, sum(capacities))
