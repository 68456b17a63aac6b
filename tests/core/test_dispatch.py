import itertools
import re

import pytest
from support import check_against_definition

import core_compiler as cc
from core_compiler import ir
from core_compiler.lowering.default_schedule import default
from core_plugin_llvm.codegen import LlvmCodegen


def addition():
    graph = cc.Graph()
    graph.output("y", graph.input("a", (100,)) + graph.input("b", (100,)))
    return graph


def offering(*offers, **hooks):
    """A plugin object with these strategies, and other hooks by name."""
    hooks["strategies"] = lambda self: offers
    return type("Plugin", (), {name: cc.hookimpl(hook) for name, hook in hooks.items()})()


def strategy(name, key, priority=0, build=default.build, **options):
    return cc.Strategy("add", key, cc.Schedule(name, build), priority, **options)


def fates(*plugins, target="llvm -device=mine"):
    module = check_against_definition(addition(), target, registry=cc.Registry(*plugins))
    return {fate.name: fate.outcome for fate in module.program.report.groups[0].fates}


def test_ranking_is_by_key_then_priority_then_name_in_any_order_of_installation():
    offers = [
        strategy("add.b", "mine"),
        strategy("add.a", "mine"),
        strategy("add.low", "mine", -1),
        strategy("add.far", "llvm", 99),
    ]
    for order in list(itertools.permutations(offers))[::5]:
        assert list(fates(*map(offering, order)).items())[:4] == [
            ("add.a", "chosen"),
            ("add.b", "lost: equal in key and priority, and later by name"),
            ("add.low", "lost: priority -1 is below 0"),
            ("add.far", "lost: the key mine comes before llvm"),
        ]


def test_refusals_and_unreachable_keys_are_kept():
    found = fates(
        offering(strategy("add.picky", "mine", check=lambda _: "too small"), strategy("add.lost", "other"))
    )
    assert found["add.picky"] == "refused: too small"
    assert found["add.lost"] == "unreachable: the target has no key other"
    assert found["default"] == "lost: the default schedule is the last resort"


def overrun(k, w):
    for (i,) in k.parallel(101):
        w.store(k, i, w.inputs[0][i])


def escaped(k, w):
    for (i,) in k.parallel(100):
        value = k.let(w.inputs[0][i])
    for (i,) in k.parallel(100):
        w.store(k, i, value)


def barrier(k, w):
    for (i,) in k.parallel(100):
        k.barrier()
        w.store(k, i, w.inputs[0][i])


def grid(k, w):
    for _, thread in k.grid(1, 100):
        w.store(k, thread, w.inputs[0][thread])


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (overrun, r"test_dispatch.py:\d+: .* elements 0 to 100 of in0, which has 100"),
        (escaped, "outside the loop"),
        (barrier, "all the threads"),
        (grid, "needs a grid machine"),
        (lambda k, w: None, "never writes its result"),
        (lambda k, w: k.store(w.inputs[0], 0, 1.0), "read-only"),
        (lambda k, w: k.store(w.output, 0, ir.const(1, "int32")), "takes float32, not int32"),
        (lambda k, w: k.call("dot.uint8.int9"), "no intrinsic"),
    ],
)
def test_an_illegal_schedule_gives_way_and_is_told_why(build, problem):
    assert re.search(
        f"illegal: .*{problem}", fates(offering(strategy("add.bad", "mine", build=build)))["add.bad"]
    )


def test_a_schedule_that_raises_names_its_plugin():
    with pytest.raises(cc.PluginError, match=r"add\.bad \(Plugin\).*ZeroDivisionError"):
        fates(offering(strategy("add.bad", "mine", build=lambda k, w: 1 / 0)))


def test_a_more_specific_key_replaces_an_inherited_schedule_by_name():
    calls = []
    mine = cc.Schedule("vectors.cpu", lambda k, w: calls.append(default(k, w)))
    plugin = offering(schedules=lambda self: [("mine", mine)])
    fates(plugin, target="llvm")
    assert not calls
    assert fates(plugin)["vectors.cpu"] == "chosen"
    assert calls


def test_a_kernel_that_the_toolchain_rejects_falls_to_the_next_candidate():
    class Fussy(LlvmCodegen):
        def build(self, kernels, plan, target):
            if any(x.lanes > 1 for x in kernels[0].exprs):
                raise cc.KernelRejectedError(kernels[0].name, "no vectors")
            return super().build(kernels, plan, target)

    found = fates(offering(codegen=lambda self, key: Fussy() if key == "mine" else None))
    assert found["vectors.cpu"] == "rejected by the toolchain: no vectors"
    assert found["default"] == "chosen"


def test_a_broken_plugin_harms_no_other():
    misspelt = offering(strategy("add.never", "mine"), targts=lambda self: [])
    raising = offering(strategy("add.never", "mine"), passes=lambda self: 1 / 0)
    future = offering(strategy("add.never", "mine"))
    future.CORE_API = (99, 99)
    with pytest.warns(UserWarning, match="disabled"):
        assert "add.never" not in fates(misspelt, raising, future)
    problems = [plugin.problem for plugin in cc.Registry(misspelt, future, discover=False).plugins.values()]
    assert "Did you mean 'targets'" in problems[0]
    assert "upgrade core-compiler" in problems[1]


def test_a_private_registry_leaves_the_installed_one_alone():
    assert fates(offering(strategy("add.mine", "mine")))["add.mine"] == "chosen"
    assert "add.mine" not in cc.compile(addition(), "llvm -device=mine").explain()
