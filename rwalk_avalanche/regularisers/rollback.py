"""Going back to the running statistics of weights that someone has restored."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextlib import ExitStack

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves, tree_map_only

from .._base.checksums import weights_checksum
from .._base.hooks import Hook
from .._base.parameters import unwrap
from .._stored.states import State
from .regulariser import Regulariser
from .running_statistics import Phase

_MOST_BYTES = 2**30  # of the copies, besides the latest and those that are pinned


class _CopyAlarm:
    """Calls a function when it is deep-copied or pickled. The copy is an empty dict."""

    def __init__(self, on_copy: Callable[[], None]) -> None:
        self._on_copy = on_copy

    def __reduce__(self) -> tuple[type, tuple[()]]:
        self._on_copy()
        return OrderedDict, ()  # which torch.load takes with weights_only


class Rollback:
    """Knows the weights that a task has passed through, and the state at saved ones.

    :ivar steps: by checksum of the weights, the steps taken when they were these.
    :ivar weights_were_loaded: since the weights were last looked at.
    :ivar has_gone_back: whether the regulariser has had its state replaced. Whoever
        has bound it resets this.
    """

    def __init__(self, regulariser: Regulariser) -> None:
        self._regulariser = regulariser
        self.has_gone_back = False
        self.clear()

    def clear(self) -> None:
        """Forget all earlier weights."""
        self.steps: dict[str, int] = {}
        self.weights_were_loaded = False
        self._latest = ""
        self._states: dict[str, tuple[State, State]] = {}  # oldest first
        self._pinned: dict[Hashable, str] = {}
        self._reads: Counter[int] = Counter()  # of the weights, by step

    def watch(self, model: nn.Module) -> ExitStack:
        """Hook the model's ``state_dict`` and ``load_state_dict``, until closed."""

        def note_saving(
            module: nn.Module, _: State, prefix: str, metadata: State
        ) -> None:
            if alarm := self._note_saving(model):
                metadata["rwalk_avalanche"] = alarm

        def note_loading(*details: object) -> None:
            self.weights_were_loaded = True

        hooks, bare = ExitStack(), unwrap(model)
        if not isinstance(bare, ScriptModule):  # which takes no hooks
            saving, loading = Hook(note_saving), Hook(note_loading)
            hooks.enter_context(bare.register_state_dict_post_hook(saving))
            hooks.enter_context(bare.register_load_state_dict_post_hook(loading))
        return hooks

    def _note_saving(self, model: nn.Module) -> _CopyAlarm | None:
        """Keep the state with saved weights. A routine read keeps it only if copied.

        A read is routine if the last two steps had it too. Weight averaging makes such
        reads, and never brings those weights back.
        """
        statistics, known = self._regulariser.statistics, self.steps
        step = statistics.task_steps
        self._reads[step] += 1
        reads = self._reads = Counter(
            {s: self._reads[s] for s in range(step - 2, step + 1)}
        )
        is_routine = reads[step] <= min(reads[step - 1], reads[step - 2])
        self.note_weights(model, keep=not is_routine)

        def keep_if_current() -> None:
            if self.steps is known and statistics.task_steps == step:
                self.note_weights(model, keep=True)

        return _CopyAlarm(keep_if_current) if is_routine else None

    def note_weights(
        self, model: nn.Module, *, keep: bool = False, pin: Hashable = None
    ) -> str:
        """Restore the state that was saved with these weights, if any.

        :param keep: whether they may come back, so that the state must be kept.
        :param pin: it is then kept until the next call with this ``pin``.
        :return: the weights' checksum.
        """
        statistics = self._regulariser.statistics
        if statistics.phase is not Phase.BETWEEN_STEPS:  # a closure saves the weights
            return ""
        checksum = weights_checksum(model)
        self.go_back(checksum, statistics.task_steps)
        if keep:
            self._keep(checksum, pin)
        return checksum

    def go_back(self, checksum: str, steps: int) -> bool:
        """Note the weights after so many steps, and tell whether they are earlier ones.

        :raises ValueError: if they are, and no state was kept for them.
        """
        stood_still = checksum == self._latest and not self.weights_were_loaded
        had_other_steps = self.steps.get(checksum, steps) != steps
        self._latest, self.weights_were_loaded = checksum, False
        if stood_still or not had_other_steps:
            if had_other_steps:
                self._states.pop(checksum, None)
            self.steps[checksum] = steps
            return False
        if checksum not in self._states:
            raise ValueError(
                f"the weights of step {self.steps[checksum]} of this task were "
                f"restored, and the importances hold {steps} steps. They can go back "
                f"only to recent calls of model.state_dict(). If you call that at "
                f"every step, keep its result with copy.deepcopy. Or load the "
                f"regulariser's state that was saved with these weights, or, inside "
                f"task(), the optimizer's, such as optimizer.pt of a Trainer's "
                f"checkpoint."
            )
        regulariser, (statistics, penalty) = self._regulariser, self._states[checksum]
        regulariser.statistics.load_state_dict(statistics)
        regulariser.task_penalty = regulariser.task_penalty.from_state(penalty)
        self.has_gone_back = True
        return True

    def _keep(self, checksum: str, pin: Hashable) -> None:
        """Copy the state to the CPU, and drop the oldest copies that are too many."""
        if pin is not None:
            self._pinned[pin] = checksum
        if checksum not in self._states:
            parts = self._regulariser.statistics, self._regulariser.task_penalty
            states = tuple(part.state_dict() for part in parts)
            self._states[checksum] = tree_map_only(Tensor, Tensor.cpu, states)
        leaves = tree_leaves(self._states[checksum])
        size = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
        needed = {checksum, *self._pinned.values()}
        spare = [key for key in self._states if key not in needed]
        while len(spare) * size > _MOST_BYTES:
            del self._states[spare.pop(0)]
