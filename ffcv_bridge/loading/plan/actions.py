"""Actions: what a step does before synchronize turns it into a task. These can be fused."""

from collections.abc import Sequence
from dataclasses import dataclass

from ffcv_bridge.adapters.calling.calls import Call
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.printing import format_description
from ffcv_bridge.compiler.ir.spec import SampleSpec
from ffcv_bridge.lazy.records import TracedCall
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.runtime.tasks.base import Task
from ffcv_bridge.loading.runtime.tasks.program import MemoryImages, StoredImages


@dataclass(frozen=True)
class Candidate:
    """An input candidate: one way to pass a sample to a foreign transform."""

    conversion: Conversion
    spec: SampleSpec  # Of the converted sample.
    is_as_is: bool = False  # The sample is exactly what the previous foreign transform returned.
    is_mask: bool = False

    def describe(self) -> str:
        return "a number" if self.conversion.to_number else str(self.spec)


@dataclass(frozen=True)
class ReadImages:
    """Decode stored images. The reading is the crop and resize of one of FFCV's decoders."""

    stored: StoredField
    reading: d.Reading = ()
    uses_fast_dct: bool = False

    def __str__(self) -> str:
        return f"ReadImages({self.stored.name!r})"


@dataclass(frozen=True)
class CallEach:
    """Call a transform in its library, on each sample."""

    call: Call
    candidate: Candidate | None = None  # None for a conversion of our own.
    fields: tuple[Step, ...] = ()  # For a Joint: the same work as one step per field.
    split: tuple[Step, ...] = ()  # For a Joint's composition: each field's result, part by part.

    @property
    def is_traced(self) -> bool:
        return isinstance(self.call, TracedCall)

    def __str__(self) -> str:
        return f"CallEach({self.candidate.describe()})" if self.candidate else "CallEach"


@dataclass(frozen=True)
class CallChain:
    """Consecutive steps that one worker applies to each sample in turn.

    They are `CallEach` steps, and `Compiled` steps that lie between calls or that
    continue the lazy image of traced code.
    """

    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return "CallChain"


@dataclass(frozen=True)
class Compiled:
    """Run kernels on each sample."""

    reading: d.Reading
    source: StoredImages | MemoryImages  # The input of its program.
    builder: ProgramBuilder  # That program, up to and including this step.
    continues: bool = False  # It extends the previous step's program, so the two must be fused.
    branches: tuple[tuple["Compiled", SampleSpec], ...] = ()  # If it has several results.
    # The calls that the program replaces, for samples that do not fit it. None if a step is no
    # call, or must make the same draws as another field's kernels.
    replaced: tuple[Step, ...] | None = None
    byte_results: frozenset[int] = frozenset()  # Results whose last table is applied on a device.

    def __str__(self) -> str:
        return "\n".join(["Compiled", *map(format_description, self.reading)])


@dataclass(frozen=True)
class CompiledTogether:
    """Run a program on each field of a Joint. A sample that fails one goes to the library."""

    programs: tuple[Step, ...]  # A `Compiled` step for each input.
    replaced: Step  # The call that takes all fields as a tuple.

    def __str__(self) -> str:
        return "\n".join(["CompiledTogether", *str(self.programs[0].action).splitlines()[1:]])


Action = Task | ReadImages | CallEach | CallChain | Compiled | CompiledTogether


def get_candidate(step: Step) -> Candidate:
    """Return the input that infer chose for a step that calls a user's transform."""
    candidate = step.get_action(CallEach).candidate
    assert candidate is not None
    return candidate


def list_chained(step: Step) -> tuple[Step, ...]:
    """Return the steps of a chain, or else the step itself."""
    return step.action.steps if isinstance(step.action, CallChain) else (step,)


def find_shared_picks(steps: Sequence[Step]) -> tuple[d.Pick, ...]:
    """What a sample must pick to reach any step of a chain. A program tests its picks itself."""
    picks = steps[0].entry.picks
    is_shared = all(
        isinstance(step.action, CallEach) and step.entry.picks == picks for step in steps
    )
    return picks if is_shared else ()


def start_program(source: Step) -> Compiled:
    """Return an empty program that starts from the value of `source`."""
    images = MemoryImages(source.entry.site, source.spec)
    return Compiled((), images, ProgramBuilder.start(images.pixels, images.site), replaced=())
