"""Recognises normalisation, GELU and attention where an exporter has spelt them out."""

import core_compiler as cc

from .attention import match_attention
from .formulas import match_gelu, match_normalize, match_softmax
from .siblings import join_products


def recognise(graph: cc.Graph, _target: cc.Target, _precision: cc.Precision | None) -> cc.Graph:
    return graph.rewrite(match_normalize, match_softmax, match_gelu, match_attention)


PASSES = [
    cc.Pass("patterns", "match", recognise),
    cc.Pass("join_products", "match", join_products, key="gpu", priority=-1),
]
