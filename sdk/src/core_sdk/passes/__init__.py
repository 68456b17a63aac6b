"""Graph passes for any target: they recognise what an exporter has spelt out, and make it less work."""

import core_compiler as cc

from . import precision
from .attention import match_attention
from .formulas import match_gelu, match_normalize, match_softmax
from .groups import normalize_by_channel
from .siblings import join_products
from .slices import hoist_slices


def recognise(graph: cc.Graph, _target: cc.Target, _precision: cc.Precision | None) -> cc.Graph:
    return graph.rewrite(match_normalize, match_softmax, match_gelu, match_attention)


PASSES = [
    cc.Pass("patterns", "match", recognise),
    cc.Pass("normalize_by_channel", "match", normalize_by_channel, priority=-1),
    cc.Pass("hoist_slices", "match", hoist_slices, priority=-1),
    cc.Pass("join_products", "match", join_products, key="gpu", priority=-2),
    *precision.PASSES,
]
