"""Going back to the running statistics of weights that someone has restored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_MOST_BYTES = 2**30  # of the copies, besides the latest and those that are pinned


class EarlierStates:
    """The weights that a task has passed through, and the state at the saved ones.

    :ivar steps: by checksum of the weights, the steps taken when they were these.
    :ivar were_loaded: whether weights have been loaded since the last visit.
    """

    def __init__(self) -> None:
        self.steps: dict[str, int] = {}
        self.were_loaded = False
        self._latest = ""
        self._states: dict[str, Any] = {}  # oldest first
        self._pinned: dict[Hashable, str] = {}
        self._reads: Counter[int] = Counter()  # of the weights, by step

    def is_routine_read(self, steps: int) -> bool:
        """Count a read of the weights, and tell if the last two steps had it too.

        Weight averaging reads them at every step, and never brings those weights back.
        """
        self._reads[steps] += 1
        recent = {step: self._reads[step] for step in range(steps - 2, steps + 1)}
        self._reads = Counter(recent)
        return recent[steps] <= min(recent[steps - 1], recent[steps - 2])

    def visit(self, checksum: str, steps: int) -> Any:
        """Note the weights. If they are earlier ones, return the state saved with them.

        :raises ValueError: if they are earlier ones, and no state was kept for them.
        """
        stood_still = checksum == self._latest and not self.were_loaded
        has_other_steps = self.steps.get(checksum, steps) != steps
        self._latest, self.were_loaded = checksum, False
        if stood_still and has_other_steps:
            self._states.pop(checksum, None)
        elif has_other_steps and checksum in self._states:
            return self._states[checksum]
        elif has_other_steps:
            raise ValueError(
                f"the weights of step {self.steps[checksum]} of this task were "
                f"restored, and the importances hold {steps} steps. They can go back "
                f"only to recent calls of model.state_dict(). If you call that at "
                f"every step, keep its result with copy.deepcopy. Or load the "
                f"regulariser's state that was saved with these weights, or, inside "
                f"task(), the optimizer's, such as optimizer.pt of a Trainer's "
                f"checkpoint."
            )
        self.steps[checksum] = steps
        return None

    def keep(self, save: Callable[[], Any], pin: Hashable = None) -> None:
        """Keep a copy of the state, on the CPU, with the weights last visited.

        :param pin: it is then kept until the next call with this ``pin``.
        """
        if pin is not None:
            self._pinned[pin] = self._latest
        if self._latest not in self._states:
            self._states[self._latest] = tree_map_only(Tensor, Tensor.cpu, save())
        leaves = tree_leaves(self._states[self._latest])
        size = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
        needed = {self._latest, *self._pinned.values()}
        spare = [checksum for checksum in self._states if checksum not in needed]
        for checksum in spare[::-1][_MOST_BYTES // max(1, size) :]:
            del self._states[checksum]
