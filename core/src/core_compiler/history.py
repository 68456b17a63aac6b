"""What was decided about a graph before dispatch, for `explain` to tell."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """Where some of a model's `nodes` run. `reason` says why the target did not take them."""

    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    where: str
    reason: str | None
    products: int
    """Multiply-accumulates, in convolutions and matrix products."""


@dataclass(frozen=True)
class RegionReport:
    """`groups` are positions in the report. Only an accelerator's region has bytes copied."""

    name: str
    groups: tuple[int, ...]
    weight_bytes: int
    bytes_in: int = 0
    bytes_out: int = 0


@dataclass(frozen=True)
class History:
    passes: tuple[str, ...] = ()
    """A line for each pass that changed the graph, or was declined."""
    sites: tuple[Site, ...] = ()
    regions: tuple[RegionReport, ...] = ()

    @property
    def share(self) -> float:
        """The part of the multiply-accumulates that the target took."""
        taken = sum(site.products for site in self.sites if site.reason is None)
        return taken / max(sum(site.products for site in self.sites), 1)

    def lines(self) -> list[str]:
        lines = [f"pass {line}" for line in self.passes]
        alike: defaultdict[tuple[str, str | None], list[Site]] = defaultdict(list)
        for site in sorted(self.sites, key=lambda site: site.reason is not None):
            alike[site.where, site.reason].append(site)
        if alike:
            lines += ["", f"placement: {self.share:.1%} of the multiply-accumulates are offloaded"]
        for (where, reason), sites in alike.items():
            lines.append(f"  on {where}, since {reason}:" if reason else f"  offloaded to {where}:")
            lines += [f"    {' '.join(map(repr, x.nodes))} ({', '.join(x.ops)})" for x in sites]
        if self.regions:
            sent, fetched = sum(x.bytes_in for x in self.regions), sum(x.bytes_out for x in self.regions)
            lines += ["", f"each run copies {sent:,} bytes to the accelerator and {fetched:,} back"]
        for x in self.regions:
            copies = f", {x.bytes_in:,} in, {x.bytes_out:,} out" * bool(x.bytes_out)
            lines.append(f"  {x.name}: kernels {list(x.groups)}, {x.weight_bytes:,} bytes of weights{copies}")
        return lines
