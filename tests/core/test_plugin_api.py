"""API versions, pluggy's options, and keys that a device adds."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest

import core_compiler as cc
from core_compiler.plugins import hooks


class Plugin(SimpleNamespace):
    __hash__ = object.__hash__
    __eq__ = object.__eq__


def problem(**members):
    return cc.Registry(Plugin(**members), discover=False).plugins["Plugin"].problem


@pytest.mark.parametrize(
    ("declared", "said"),
    [
        ((1, 2), "the core has 3 to 5; upgrade the plugin"),
        *((x, None) for x in [(1, 3), (3, 3), (4, 4), (5, 9), (1, 9)]),
        ((6, 7), "upgrade core-compiler"),
        *((x, "two whole numbers") for x in [4, (4,), "45", (5, 3), ("3", "5")]),
    ],
)
def test_a_plugin_loads_if_it_shares_a_version_with_the_core(declared, said, monkeypatch):
    monkeypatch.setattr(hooks, "OLDEST_API", 3)
    monkeypatch.setattr(hooks, "API", 5)
    assert said in problem(CORE_API=declared) if said else not problem(CORE_API=declared)


def test_plugins_of_the_first_release_load():
    assert problem(CORE_API=(1, 1)) is None


@pytest.mark.parametrize("option", ["wrapper", "hookwrapper"])
@pytest.mark.parametrize("hook", ["strategies", "codegen"])
def test_a_wrapper_is_refused_by_name(hook, option):
    def around():
        return (yield)

    assert f"its {hook} hook has {option}=True" in problem(**{hook: cc.hookimpl(**{option: True})(around)})


@pytest.mark.parametrize("option", ["tryfirst", "trylast"])
def test_an_order_that_would_have_no_effect_is_refused_by_name(option):
    assert f"{option}=True" in problem(strategies=cc.hookimpl(**{option: True})(lambda: None))


@pytest.mark.parametrize(
    ("a", "z", "winner"), [({}, {}, "a"), ({}, {"tryfirst": True}, "z"), ({"trylast": True}, {}, "z")]
)
def test_tryfirst_and_trylast_order_the_plugins_of_one_key(a, z, winner):
    def offering(name, options):
        return Plugin(__name__=name, codegen=cc.hookimpl(**options)(lambda key: name))

    kind = Plugin(targets=cc.hookimpl(lambda: [cc.TargetKind("toy")]))
    registry = cc.Registry(offering("z", z), offering("a", a), kind, discover=False)
    assert registry.codegen(cc.Target.parse("toy", registry)) == winner


def test_an_optional_hook_of_a_later_version_is_passed_over():
    assert problem(linkers=cc.hookimpl(optionalhook=True)(lambda: None)) is None


def test_a_device_adds_keys_when_they_are_first_needed():
    asked = []

    def device_keys(options):
        asked.append(options)
        return ["cpu"] * (options.model == "roomy")

    kind = replace(cc.Registry.installed().kind("llvm"), name="toy", keys=("llvm",), tags={})
    registry = cc.Registry(Plugin(targets=cc.hookimpl(lambda: [replace(kind, device_keys=device_keys)])))
    roomy, plain = (cc.Target.parse(x, registry) for x in ("toy -model=roomy -device=mine", "toy"))
    assert registry.codegen(roomy) and registry.device(roomy) and not asked
    assert (roomy.keys, plain.keys) == (("mine", "toy", "cpu", "llvm"), ("toy", "llvm"))
    graph = cc.Graph()
    graph.output("y", graph.input("a", (4, 8)) @ graph.input("b", (8, 16)))
    chosen = [cc.lower(graph, x).selections[0].candidate.name for x in (roomy, plain)]
    assert chosen == ["matmul.cpu", "default"]
    assert cc.records.device_key(roomy).startswith("mine/toy/llvm:")


def test_a_target_and_a_unit_of_it_reach_another_process():
    target = cc.Target.parse("llvm -num-cores=3")
    unit = target.on(replace(target.machine, vector_bytes=256))
    assert pickle.loads(pickle.dumps([target, unit])) == [target, unit] and target != unit
    assert pickle.loads(pickle.dumps(unit)).machine.vector_bytes == 256
