"""What the plugins need to know of experiences: their tasks, boundaries and streams."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any

from avalanche.benchmarks.scenarios.dataset_scenario import DatasetExperience
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.utils import concat_datasets

from .strategies import Strategy

if TYPE_CHECKING:
    from typing import TypeAlias

Experience: TypeAlias = DatasetExperience


def is_online(experience: Experience) -> bool:
    """Tell whether this is one of the small chunks that online streams consist of."""
    return isinstance(experience, OnlineCLExperience)


def is_part_of_task(experience: Experience) -> bool:
    """Tell whether this is a chunk of an online stream with task boundaries."""
    return is_online(experience) and experience.access_task_boundaries


def lacks_boundaries(experience: Experience) -> bool:
    """Tell whether this is a chunk of an online stream without task boundaries."""
    return is_online(experience) and not experience.access_task_boundaries


def whole_task(experience: Experience) -> Experience:
    """Give the task that this is a chunk of, or else the experience itself."""
    if is_part_of_task(experience):
        return experience.origin_experience.logging()
    return experience.logging()


def tasks_in_training(strategy: Strategy) -> Sequence[Experience]:
    """List the tasks that train now: one, or several under joint training."""
    joint = getattr(strategy, "_experiences", None)  # as JointTraining has it
    return [whole_task(experience) for experience in joint or [strategy.experience]]


def join_tasks(strategy: Strategy, tasks: Sequence[Experience]) -> Experience:
    """Make one experience of all ``tasks``, for ``strategy`` to train on."""
    strategy._experiences = list(tasks)
    joint = copy(tasks[-1])
    joint._dataset = concat_datasets([task.dataset for task in tasks])
    if all(hasattr(task, "classes_in_this_experience") for task in tasks):
        classes = {c for task in tasks for c in task.classes_in_this_experience}
        joint.classes_in_this_experience = sorted(classes)  # which a criterion may read
    return joint


def task_key(experience: Experience) -> list[int]:
    """Give the position and size of the task, which tell it from its neighbours."""
    task = whole_task(experience)
    return [task._current_experience, len(task.dataset)]  # None outside a stream


def ends_task(experience: Experience, chunks_seen: int) -> bool:
    """Tell whether the task is over, once ``chunks_seen`` of its chunks have trained.

    The count is needed because Avalanche does not set ``is_last_subexp`` when the
    parts divide a task evenly.
    """
    if not is_part_of_task(experience):
        return True
    return experience.is_last_subexp or chunks_seen == experience.sub_stream_length


def count_chunk(experience: Experience, chunks_seen: int) -> int:
    """Count the chunks of the task so far, with the one that starts now."""
    continues = is_part_of_task(experience) and not experience.is_first_subexp
    return chunks_seen + 1 if continues else 1


def stream_length(stream: Any) -> int:
    """Give the length of the whole stream behind a slice, or 0 if it is unknown."""
    return stream._full_length() if hasattr(stream, "_full_length") else 0


def _origin(experience: Experience) -> Experience:
    """Give the experience that an online chunk was cut from, or else itself."""
    origin = getattr(experience.logging(), "origin_experience", None)
    return (experience if origin is None else origin).logging()


def stream_position(experience: Experience) -> int:
    """Give the place of the experience, or of its origin, in its stream, or −1."""
    position = _origin(experience)._current_experience
    return -1 if position is None else position


def datasets_at(position: int, known: Iterable[Experience]) -> list[AvalancheDataset]:
    """List the datasets at ``position`` of the streams of the ``known`` experiences.

    Those of the known experiences themselves come first.
    """
    origins = {id(origin.dataset): origin for origin in map(_origin, known)}.values()
    found = [e.dataset for e in origins if position in (-1, stream_position(e))]
    for stream in {id(e._origin_stream): e._origin_stream for e in origins}.values():
        if 0 <= position < stream_length(stream):
            found.append(stream._make_experience(position).dataset)
        elif stream is not None and not stream_length(stream):
            found += [e.dataset for e in stream if stream_position(e) == position]
    return found
