"""Each pass returns a new graph, and does not modify the earlier ones."""

from dataclasses import replace

import albumentations as A
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.pipeline import PipelineSpec
from PIL import ImageOps
from support.loading import MEAN, STD

from ffcv_bridge import Joint, Views
from ffcv_bridge.cli.diagnostics.planning import format_passes, open_context
from ffcv_bridge.loading.plan.actions import Compiled
from ffcv_bridge.loading.plan.explain import list_rows
from ffcv_bridge.loading.plan.fuse import fuse
from ffcv_bridge.loading.plan.graph import Graph
from ffcv_bridge.loading.plan.infer.traversal import infer
from ffcv_bridge.loading.plan.parse.pipelines import parse
from ffcv_bridge.loading.plan.passes import run_passes
from ffcv_bridge.loading.plan.select.selection import select
from ffcv_bridge.loading.plan.synchronize import synchronize
from ffcv_bridge.loading.runtime.tasks.base import Task
from ffcv_bridge.loading.runtime.tasks.program import RunProgram

TO_TORCH = [F.ToTensor(), F.ToTorchImage(), F.Convert(torch.float16), T.Normalize(MEAN, STD)]
PIPELINES = {
    "library": [
        T.RandomCrop(16),
        T.RandomApply([T.ColorJitter(0.4), ImageOps.mirror]),
        T.ToTensor(),
    ],
    "ffcv": [F.RandomHorizontalFlip(), F.Cutout(2), *TO_TORCH],
    "views": [Views(T.RandomCrop(8), [], [ImageOps.flip, A.HorizontalFlip()])],
}
JOINTS = {
    "traced joint": [A.HorizontalFlip(), A.ThinPlateSpline(), A.Morphological()],
    "compiled joint": [A.HorizontalFlip(), A.RandomCrop(8, 8)],
}


@pytest.fixture(params=[*PIPELINES, *JOINTS])
def planning(data, request):
    path, pipelines = data.small.path, {"image": PIPELINES.get(request.param)}
    if request.param in JOINTS:
        joint = Joint(A.Compose(JOINTS[request.param]))
        pipelines = {"image": [joint.image], "twin": PipelineSpec("image", None, [joint.image])}
    with open_context(path, pipelines) as opened:
        yield opened


def test_no_pass_changes_the_graph_that_it_is_given(planning):
    specs, context = planning
    graphs = [parse(specs, context.storage.fields)]
    texts = [repr(graphs[0])]

    for run_pass in (infer, select, fuse, synchronize):
        graphs.append(run_pass(graphs[-1], context))
        texts.append(repr(graphs[-1]))

    assert [repr(Graph(graph.outputs)) for graph in graphs] == texts
    assert len(set(texts)) == 5


def test_only_select_compiles_and_only_synchronize_makes_stages(planning):
    graphs = run_passes(*planning)

    def list_passes(test):
        return [name for name, graph in graphs.items() if any(map(test, graph.steps))]

    assert list_passes(lambda step: isinstance(step.action, Compiled)) == ["select", "fuse"]
    assert list_passes(lambda step: isinstance(step.action, RunProgram)) == ["synchronize"]
    assert list_passes(lambda step: step.stage is not None) == ["synchronize"]
    assert all(isinstance(step.action, Task) for step in graphs["synchronize"].steps)


def test_infer_does_not_depend_on_what_will_be_compiled(planning):
    specs, context = planning

    graphs = [run_passes(specs, replace(context, compile=compile)) for compile in (True, False)]

    assert repr(graphs[0]["infer"]) == repr(graphs[1]["infer"])
    reasons = [[row.reason for row in list_rows(graph["select"])] for graph in graphs]
    assert reasons[0] != reasons[1]


def test_consecutive_calls_of_a_joint_make_one_worker_call(data):
    joint = Joint(A.Compose([A.ThinPlateSpline(), A.Morphological()]))
    pipelines = {"image": [joint.image], "twin": PipelineSpec("image", None, [joint.image])}

    passes = format_passes(data.small.path, pipelines)

    assert passes["synchronize"].count("CallInWorkers") == 1


@pytest.mark.slow
def test_a_long_pipeline_is_planned(data):
    passes = format_passes(data.small.path, {"image": [T.RandomHorizontalFlip()] * 1200})

    assert passes["programs"].count("flip(") == 1200
