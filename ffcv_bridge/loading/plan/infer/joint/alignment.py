"""Refuses steps outside a `Joint` that would move one of its fields away from the others."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import compress, product, repeat

from ffcv_bridge.adapters.calling.describing import describe
from ffcv_bridge.adapters.compositions import list_changed
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.adapters.torchvision.marking import find_role
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.roles import IMAGE, PIXELS, POINTS, Role
from ffcv_bridge.compiler.ir.samples import to_array
from ffcv_bridge.loading.plan.actions import CallEach
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import name_operation
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.plan.infer.joint.movement import Movement, Movements, follow_mark
from ffcv_bridge.loading.steps import Member
from ffcv_bridge.utils.errors import PipelineError

_FIXED = Movements(Movement(True), Movement(True))
_RANDOM = Movements(Movement(True, True), Movement(True, True))
_FFCV_GEOMETRY = {
    "CenterCropRGBImageDecoder": _FIXED,
    "RandomResizedCropRGBImageDecoder": _RANDOM,
    "RandomHorizontalFlip": _RANDOM,
    "RandomResizedCrop": _RANDOM,
    "RandomTranslate": _RANDOM,
}
_DISPLACING = (d.Flip, d.RandomWindow, d.Remap, d.Warp)
_MAX_FRACTION = 2  # Coordinates that all lie below this are fractions of the image's sides.


class Alignment:
    """The checks of one `Joint`. `inferred` maps the steps of the parsed `graph`, as they come."""

    def __init__(
        self, context: Context, graph: Graph, inferred: Mapping[Step, Step], members: Sequence[Step]
    ) -> None:
        self._graph = graph
        self._inferred = inferred
        self._follow_mark = cache(partial(follow_mark, context))
        self._roles = {member: self._find_role(member) for member in members}
        self._points = [member for member, role in self._roles.items() if role in POINTS]
        self._images = [member for member, role in self._roles.items() if role == "image"]
        self._masks = [member for member, role in self._roles.items() if role == "mask"]
        self._partners = [member for member in members if member in (*self._masks, *self._points)]

    def check_before(self) -> None:
        """Masks may be resized along with their images, whose sizes are compared later."""
        points = self._points
        for member, partner in self._list_pairs():
            for step in _list_ancestors(member):
                found = self._find_movements(step)
                # A library's resize counts even if the probe samples have its size already.
                moves_points = points and (found.in_pixels.moves or self._list_geometry(step))
                if found.in_pixels.is_random or moves_points:
                    raise _refuse(step, member, next(iter(points), partner), "before")

    def check_after(self) -> None:
        for member, partner in self._list_pairs():
            if step := self._find_later_move(member, partner):
                raise _refuse(step, member, partner, "after")

    def _list_pairs(self) -> list[tuple[Step, Step]]:
        """List each member that has pixels, with each member that they must fit."""
        return [*product(self._images, self._partners), *product(self._masks, self._images[:1])]

    def _find_role(self, member: Step) -> Role | None:
        """A target counts as what it holds."""
        if (role := member.entry.transform.role) != "target":
            return role
        samples = self._inferred[member.source].probe
        roles = (find_role(member.entry.field, sample) for sample in samples)
        return next(filter(None, roles), None)

    def _find_later_move(self, step: Step, partner: Step) -> Step | None:
        """Return a step that misaligns the field, unless another view or branch stays aligned."""
        found = None
        for user in self._graph.users[step]:
            if user is None:
                return None
            if self._misaligns(user, partner):
                found = user
            elif (found := self._find_later_move(user, partner)) is None:
                return None
        return found

    def _misaligns(self, step: Step, partner: Step) -> bool:
        """Padding leaves pixel coordinates valid, and a resize leaves fractions valid."""
        found = self._find_movements(step)
        if self._roles[partner] not in POINTS:
            return found.in_pixels.is_random and found.in_fractions.is_random
        if found == Movements():
            return False
        # The user's next step on the boxes may follow a fixed move, but cannot know the draws.
        if any(user and not user.entry.is_operation for user in self._graph.users[partner]):
            return found.in_pixels.is_random and found.in_fractions.is_random
        return (found.in_fractions if self._holds_fractions(partner) else found.in_pixels).moves

    def _holds_fractions(self, member: Step) -> bool:
        if member.entry.transform.role not in POINTS:
            return False
        samples = map(to_array, self._inferred[member].probe)
        return all((rows[..., :2] < _MAX_FRACTION).all() for rows in samples)

    def _find_movements(self, step: Step) -> Movements:
        transform = step.entry.transform
        if isinstance(transform, Member):
            return _RANDOM if self._leaves_partner_behind(step) else Movements()
        if (name := name_operation(transform)) or not step.inputs:
            return _FFCV_GEOMETRY.get(name or "", Movements())
        if (geometry := self._list_geometry(step)) == []:
            return Movements()
        is_random = geometry and d.draws(self._read(step) or ())
        if is_random and any(isinstance(effect, _DISPLACING) for effect in geometry or ()):
            return _RANDOM
        return self._follow_mark(self._inferred[step])

    def _leaves_partner_behind(self, member: Step) -> bool:
        """Whether another Joint may move this image without one of our masks or boxes."""
        joint = member.entry.transform.joint
        others = [
            step.entry
            for step in self._graph.steps
            if isinstance(step.entry.transform, Member) and step.entry.transform.joint is joint
        ]
        is_library = find_adapter(joint.transform).list_kinds(joint.transform) is not None
        mixes = any(entry.transform.role == "labels" for entry in others) and len(others) == 2
        moved = {entry.field for entry in others}
        has_all = all(partner.entry.field in moved for partner in self._partners)
        return is_library and not (has_all or mixes) and list_changed(joint.transform) > PIXELS

    def _list_geometry(self, step: Step) -> list[d.Description] | None:
        """Return a transform's effects on positions, or None if its library does not tell."""
        transform = step.entry.transform
        if isinstance(transform, Member) or list_changed(transform) == IMAGE:
            return []
        if (reading := self._read(step)) is None:
            return None
        return list(_list_possible_geometry(reading))

    def _read(self, step: Step) -> d.Reading | None:
        action = self._inferred[step].action
        if not (isinstance(action, CallEach) and action.candidate and action.candidate.spec.kind):
            return None
        try:
            return describe(step.entry.transform, action.candidate.spec.as_input()).reading
        except d.Declined:
            return None


def _refuse(step: Step, member: Step, partner: Step, where: str) -> PipelineError:
    return PipelineError(
        f"{step.entry.site} moves pixels {where} .{member.entry.transform.role}, so field "
        f"{partner.entry.field!r} would no longer fit them.",
        remedy=f"Crop, resize, flip and warp inside the Joint, not {where} it.",
    )


def _list_possible_geometry(reading: d.Reading) -> Iterator[d.Description]:
    """Leave out the options that no sample picks, as in a flip with `p=0`."""
    for effect in reading:
        if isinstance(effect, d.Branching):
            weights = effect.weights if isinstance(effect, d.Choice) else repeat(1.0)
            for branch in compress(effect.branches, weights):
                yield from _list_possible_geometry(branch)
        elif isinstance(effect, (d.Geometric, *_DISPLACING)):
            yield effect


def _list_ancestors(step: Step) -> Iterator[Step]:
    while step.inputs:
        yield (step := step.source)
