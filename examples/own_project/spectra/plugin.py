"""The hooks. Every `sdk` command imports this module, so it imports nothing heavy."""

import core_compiler as cc

CORE_API = (1, 1)


@cc.hookimpl
def strategies():
    from .energy import check, vectorised

    return [cc.Strategy("energy", "cpu", vectorised, check=check)]
