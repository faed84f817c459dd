"""Outputs that lie at the very address of an input that the plan offers them."""

import pytest

from hipserve.graph import Graph
from hipserve.verify import random_inputs
from tests.cases.dag import Dag
from tests.devices.test_generated_kernels import seeded


def assert_same_in_place(run, graph, inputs):
    """Each output takes the last input on offer that is free, and no bit changes. Returns the names of those inputs."""
    drafted = run.draft(graph)
    plan, taken = drafted.plan, set()
    with run.load(plan, drafted.sources) as resident:
        resident.upload(inputs)
        apart = resident.run()
        for position, port in enumerate(plan.outputs, len(plan.inputs)):
            for source in [each for each in port.in_place if each not in taken][-1:]:
                taken.add(source)
                resident.addresses[position] = resident.addresses[source]
        resident.binding = resident.loaded.bind(dict(enumerate(resident.addresses)))
        resident.enqueue()
        shared = resident.download()
    assert [name for name in apart if apart[name].tobytes() != shared[name].tobytes()] == []
    return {plan.inputs[source].name for source in taken}


def updates(seed, elements):
    """A random graph, and an update of each of its inputs by whatever fits."""
    case = Dag(seed, None, elements, products=elements < 1000)
    graph = case.graph
    while len(case.live) < 6:
        case.grow()
    for position, old in enumerate([each for each in graph.tensors if not each.virtual and each.value is None]):
        fitting = [each for each in case.live if len(each.dims) == len(old.dims)]
        fitting = [each for each in fitting if all(a in (1, b) for a, b in zip(old.dims, each.dims, strict=True))]
        gradient = case.pick(fitting or [old])
        if gradient.dims != old.dims:
            gradient = graph.reduction(gradient, "avg", old.dims)
        if case.chance():
            velocity = case.fresh(old.dims)
            gradient = graph.add(graph.mul(velocity, 0.9), gradient)
            gradient.set_name(f"velocity{position}").set_output().set_stride(velocity.strides)
        decayed = graph.mul(old, 0.5)
        new = graph.sub(decayed, gradient).set_name(f"new{position}").set_output().set_stride(old.strides)
        if old.size > 1 and case.chance():
            case.output(
                f"norm{position}", graph.reduction(case.pick([old, decayed, new]), "norm2", [1] * len(old.dims))
            )
    case.output("last", graph.neg(case.live[-1]))
    return case.finish()


@pytest.mark.parametrize("seed", seeded(12, 40))
def test_updates_in_random_graphs(run_gpu, seed):
    assert_same_in_place(run_gpu, *updates(seed, 200))


@pytest.mark.parametrize("seed", seeded(0, 10))
def test_updates_large_enough_to_split_and_loop(run_gpu, seed):
    assert assert_same_in_place(run_gpu, *updates(seed, 40_000))


def test_a_sum_in_the_loop_that_overwrites_its_terms(run_gpu):
    graph = Graph()
    old, step = graph.tensor("old", (2, 4100)), graph.tensor("step", (2, 4100))
    decayed = graph.mul(old, 0.5)  # stored by an earlier kernel, so only the sum loads `old`
    scaled = graph.mul(step, graph.matmul(graph.view(decayed, (2, 2)), graph.tensor("mix", (2, 1))))
    graph.reduction(graph.mul(old, scaled), "add", axes=[1]).set_output()
    graph.sub(decayed, scaled).set_output()
    assert assert_same_in_place(run_gpu, graph, random_inputs(graph.validate())) == {"old"}
