"""Knowledge graphs: a document is a chain of neighbouring edges, each written as a sentence.

Edges get their split before they are chained. An edge's split key is one of its two ends, whichever way it points
and whatever its relation. Only edges whose keys share a split are chained together.
"""

import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from data_prep.checksums import hash64
from data_prep.document import Document, LeftOut, Passage
from data_prep.errors import UserError
from data_prep.sources import edges, relations
from data_prep.sources.edges import Edge
from data_prep.sources.options import Options
from data_prep.sources.selection import Selection
from data_prep.splits import split_of_key

FAN = 8  # edges that a search takes from one node, so that a hub does not fill it
LONGEST = 32  # edges in a chain
MOST_EDGES = 20_000_000  # the graph is held in memory; ConceptNet has about 3 million in English


def read(paths: Iterable[Path], options: Options, selection: Selection) -> Iterator[Document | LeftOut]:
    distinct: dict[tuple[str, str, str], Edge] = {}
    for path in paths:
        for edge in edges.read(path, options, selection):
            if isinstance(edge, LeftOut):
                yield edge
            elif distinct.setdefault(_identity(edge), edge) is not edge:
                yield LeftOut("repeated edge", str(path))
            elif len(distinct) > MOST_EDGES:
                raise UserError(f"{path}: more than the limit of {MOST_EDGES:,} edges; prepare it as several sources")

    rng = random.Random(options.seed)
    splits = defaultdict(list)
    for _, edge in sorted(distinct.items()):
        splits[split_of_key(_split_key(edge))].append(edge)
    chains = [chain for group in splits.values() for chain in _chains(group, rng)]
    rng.shuffle(chains)  # so that any prefix has every split
    for chain in chains:
        passages = tuple(Passage(relations.sentence(*edge), "concept") for edge in chain)
        yield Document(passages, f"the chain from {chain[0].head!r:.60}", _split_key(chain[0]))


def _identity(edge: Edge) -> tuple[str, str, str]:
    return edge.head.casefold(), edge.relation.lower(), edge.tail.casefold()


def _ends(edge: Edge) -> tuple[str, str]:
    return edge.head.casefold(), edge.tail.casefold()


def _split_key(edge: Edge) -> str:
    """An end and not the pair, so that held-out edges come in stars, which can be chained."""
    return "node " + min(_ends(edge), key=lambda node: hash64(b"end " + node.encode()))


def _chains(group: list[Edge], rng: random.Random) -> list[list[Edge]]:
    """Every edge once. Following edges from head to tail reads best, so other ways only mend what that leaves alone."""
    rng.shuffle(group)
    forward = list(_searches(group, both_ways=False))
    mended = list(_searches([chain[0] for chain in forward if len(chain) == 1], both_ways=True))
    chains = [chain for chain in (*forward, *mended) if len(chain) > 1]
    passing = defaultdict(list)  # the chains through each node, each of which may take one more edge there
    for chain in chains:
        for node in dict.fromkeys(node for edge in chain for node in _ends(edge)):
            passing[node].append(chain)
    for (edge,) in (chain for chain in mended if len(chain) == 1):
        hosts = (passing[node].pop() for node in _ends(edge) for _ in range(len(passing[node])))
        if host := next((chain for chain in hosts if len(chain) < LONGEST), None):
            host.append(edge)
        else:
            chains.append([edge])
    return chains


def _searches(group: list[Edge], *, both_ways: bool) -> Iterator[list[Edge]]:
    """Breadth first. A node's list only shrinks, so a hub costs no more than its edges."""
    waiting = defaultdict(list)
    for edge in group:
        for node in _ends(edge)[: 1 + both_ways]:
            waiting[node].append(edge)
    unused = set(group)
    for start in list(waiting):
        while waiting[start]:
            chain: list[Edge] = []
            queue, seen = deque([start]), {start}
            while queue and len(chain) < LONGEST:
                here, taken = waiting.get(queue.popleft(), []), list[Edge]()
                while here and len(taken) < min(FAN, LONGEST - len(chain)):
                    if (edge := here.pop()) in unused:
                        unused.remove(edge)
                        taken.append(edge)
                for edge in sorted(taken, key=lambda edge: relations.rank(edge.relation)):
                    chain.append(edge)
                    reached = [node for node in _ends(edge) if node not in seen]
                    seen.update(reached)
                    queue += reached
            if chain:
                yield chain
