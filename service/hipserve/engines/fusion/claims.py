"""Which nodes make one step, judged by the bytes that they would move."""

from collections.abc import Callable, Sequence

from hipserve.engines.contract import Slot
from hipserve.engines.dataflow import LAZY, Dataflow
from hipserve.graph import Node

_MOST_SIBLINGS = 64
_MOST_LEFT = 256  # or each step could take, and leave again, the same long chain


def grow(seeds: Sequence[Node], flow: Dataflow, fusable: Callable[[Node], bool], with_followers: bool) -> list[Node]:
    """The seeds, and every fusable node that touches their memory and waits for nothing else.

    `with_followers` also takes unrelated nodes that are next in order, so that small kernels can share a launch.
    """
    claim = dict.fromkeys(seeds)
    queue, seen, cursor = list(seeds), set[Slot](), flow.position[seeds[-1]]

    def take(node: Node) -> bool:
        barrier = flow.barrier(node, fusable)
        if barrier and barrier not in flow.done and barrier not in claim:
            return False
        needed = flow.pending(node, flow.done, claim)
        if all(map(fusable, needed)):
            claim.update(dict.fromkeys(needed))
            queue.extend(needed)
        return node in claim

    while queue:
        node = queue.pop()
        offers = [reader for slot in flow.writes[node] for reader in flow.readers[slot]]
        largest = max(slot.nbytes for slot in flow.reads[node] + flow.writes[node])
        for slot in flow.reads[node] if fusable(node) else ():
            if slot not in seen and 8 * slot.nbytes >= largest:
                seen.add(slot)
                offers += flow.readers[slot][-_MOST_SIBLINGS:]
        for offer in offers:
            if offer not in claim and offer not in flow.done:
                take(offer)
        while with_followers and not queue and cursor + 1 < len(flow.order):
            cursor += 1
            follower = flow.order[cursor]
            with_followers = follower in claim or follower in flow.done or take(follower)
    return _without_early(claim, seeds, flow, fusable)


def _without_early(
    claim: dict[Node, None], seeds: Sequence[Node], flow: Dataflow, fusable: Callable[[Node], bool]
) -> list[Node]:
    """Leave a node to its readers' step where that moves no more bytes than storing its result now."""
    fewest = len(claim) - _MOST_LEFT
    escaping = {slot for node in claim for slot in flow.writes[node] if flow.escapes(slot, claim)}
    for node in reversed(list(claim)):
        (result, *_), readers = flow.writes[node], flow.readers[flow.writes[node][0]]
        if not isinstance(node, LAZY) or node in seeds or flow.is_port(result) or not readers:
            continue
        if any(reader in claim or flow.barrier(reader, fusable) is reader for reader in readers):
            continue
        later = 0
        for slot in flow.reads[node]:
            if flow.writer.get(slot) in claim:
                later += slot.nbytes * (1 if slot in escaping else 2)
            elif any(reader in claim and reader is not node for reader in flow.readers[slot][-_MOST_SIBLINGS:]):
                later += slot.nbytes
        if later <= 2 * result.nbytes and len(claim) > fewest:
            del claim[node]
            escaping.update(flow.reads[node])
    return list(claim)
