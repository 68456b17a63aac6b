"""Whether a pass for every CPU must leave an op as it is."""

from itertools import takewhile

import core_compiler as cc


def is_rivalled(target: cc.Target, *names: str) -> bool:
    """Whether a more specific key has a strategy for one of these ops, and so must still see each of them."""
    nearer = set(takewhile(lambda key: key != "cpu", target.keys))
    return any(x.key in nearer and x.op in names for _, x in target.registry.collect("strategies"))
