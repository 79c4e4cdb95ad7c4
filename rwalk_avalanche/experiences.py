"""What the plugins need to know of experiences: identity, boundaries and classes."""

from __future__ import annotations

from typing import Any, Sequence, Tuple

from avalanche.benchmarks.scenarios.online import OnlineCLExperience

Pair = Tuple[int, int]  # (task label, class label)


def is_online(experience: Any) -> bool:
    """Whether this is one of the small parts that online streams consist of."""
    return isinstance(experience, OnlineCLExperience)


def is_part_of_task(experience: Any) -> bool:
    """Whether this is a part of an online stream that knows its task boundaries."""
    return is_online(experience) and experience.access_task_boundaries


def whole_task(experience: Any) -> Any:
    """The experience that this one is a known part of, or else itself."""
    if is_part_of_task(experience):
        return experience.origin_experience.logging()
    return experience.logging()


def tasks_in_training(strategy: Any) -> Sequence[Any]:
    """The tasks that train now: one, or several under joint training."""
    joint = getattr(strategy, "_experiences", None)  # as JointTraining has it
    return [whole_task(experience) for experience in joint or [strategy.experience]]


def identity(experience: Any) -> list[int]:
    """Position and size of the experience's task, which tell it from its neighbours."""
    task = whole_task(experience)
    return [task._current_experience, len(task.dataset)]  # None outside a stream


def ends_task(experience: Any, parts_done: int) -> bool:
    """Whether the task is over, once ``parts_done`` of its parts have trained.

    The count is needed because Avalanche does not set ``is_last_subexp`` when the
    parts divide a task evenly.
    """
    if not is_part_of_task(experience):
        return True
    return experience.is_last_subexp or parts_done == experience.sub_stream_length


def count_part(experience: Any, parts_done: int) -> int:
    """``parts_done``, including the experience that starts now."""
    continues = is_part_of_task(experience) and not experience.is_first_subexp
    return parts_done + 1 if continues else 1


def stream_length(stream: Any) -> int:
    """The length of the stream that this one may be a slice of, or 0 if unknown."""
    return stream._full_length() if hasattr(stream, "_full_length") else 0


def task_labels(data: Any) -> list[int]:
    """Each sample's task label, or zeros if the dataset has none."""
    return [int(t) for t in getattr(data, "targets_task_labels", [0] * len(data))]


def pairs(data: Any) -> list[Pair]:
    """Each sample's task label and class label."""
    labels = getattr(data, "targets", None)
    if labels is None:
        labels = (data[i][1] for i in range(len(data)))
    return list(zip(task_labels(data), map(int, labels)))


def group_indices(keys: Sequence[Any]) -> dict[Any, list[int]]:
    """The positions of each distinct key, by sorted key."""
    groups: dict[Any, list[int]] = {key: [] for key in sorted(set(keys))}
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups
