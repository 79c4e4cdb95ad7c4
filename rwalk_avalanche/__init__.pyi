from ._avalanche.checkpoint import save_checkpoint as save_checkpoint
from .bench.baselines import baselines as baselines
from .bench.compare import compare as compare
from .bench.method import Method as Method
from .extras.augment import random_shift_flip as random_shift_flip
from .extras.augment import random_warp as random_warp
from .extras.soap import ConvSOAP as ConvSOAP
from .loop.accuracy_matrix import AccuracyMatrix as AccuracyMatrix
from .loop.memories import ExemplarMemory as ExemplarMemory
from .loop.memories import GaussianMemory as GaussianMemory
from .loop.regularisers import EWCPlusPlus as EWCPlusPlus
from .loop.regularisers import PathIntegral as PathIntegral
from .loop.regularisers import RWalk as RWalk
from .loop.solved_head import SolvedHead as SolvedHead
from .metrics.measures import average_accuracy as average_accuracy
from .metrics.measures import (
    average_incremental_accuracy as average_incremental_accuracy,
)
from .metrics.measures import backward_transfer as backward_transfer
from .metrics.measures import forgetting as forgetting
from .metrics.measures import intransigence as intransigence
from .metrics.measures import task_forgetting as task_forgetting
from .plugins.in_memory_batches import InMemoryPlugin as InMemoryPlugin
from .plugins.loss_mask import LossMaskPlugin as LossMaskPlugin
from .plugins.metrics.capacity import CapacityMetrics as CapacityMetrics
from .plugins.metrics.capacity import capacity_metrics as capacity_metrics
from .plugins.metrics.logger import TidyCSVLogger as TidyCSVLogger
from .plugins.metrics.measures import References as References
from .plugins.metrics.measures import RWalkMetrics as RWalkMetrics
from .plugins.metrics.measures import rwalk_metrics as rwalk_metrics
from .plugins.metrics.reference import reference_accuracies as reference_accuracies
from .plugins.regularisers import EWCPlusPlusPlugin as EWCPlusPlusPlugin
from .plugins.regularisers import PathIntegralPlugin as PathIntegralPlugin
from .plugins.regularisers import RWalkPlugin as RWalkPlugin
from .plugins.replay.buffer import PerClassBuffer as PerClassBuffer
from .plugins.replay.exemplar_replay import ExemplarReplayPlugin as ExemplarReplayPlugin
from .plugins.replay.gaussian_replay import GaussianReplayPlugin as GaussianReplayPlugin
from .plugins.replay.selection import (
    EntropySelectionStrategy as EntropySelectionStrategy,
)
from .plugins.replay.selection import (
    MeanOfFeaturesSelectionStrategy as MeanOfFeaturesSelectionStrategy,
)
from .plugins.replay.selection import (
    PlaneDistanceSelectionStrategy as PlaneDistanceSelectionStrategy,
)
from .plugins.replay.selection import (
    UniformSelectionStrategy as UniformSelectionStrategy,
)
from .plugins.solved_head import SolvedHeadPlugin as SolvedHeadPlugin
from .results.collection import load_results as load_results
from .results.files import load_result as load_result
from .results.files import save_result as save_result
from .results.plots import plot_capacity as plot_capacity
from .results.plots import plot_matrix as plot_matrix
from .results.plots import plot_measures as plot_measures
from .results.plots import plot_plane as plot_plane
from .results.plots import plot_tasks as plot_tasks

__version__: str
