"""How large a posted graph may be."""

from dataclasses import dataclass

from hipserve.errors import TooLarge


@dataclass(frozen=True)
class GraphLimits:
    max_nodes: int = 65_536
    max_tensors: int = 131_072
    max_graph_bytes: int = 64 * 2**20  # as sent, and again as decoded
    max_rank: int = 8

    def enforce(self, limit: str, found: int, what: str) -> None:
        """`what` has a place for the number found."""
        if found > getattr(self, limit):
            setting = "--" + limit.replace("_", "-")
            raise TooLarge(f"{what.format(found)}; the limit is {getattr(self, limit)} ({setting})")


DEFAULT_LIMITS = GraphLimits()
