"""The rows of each tuned table, as rwalk-bench commands that search their settings."""

KRONECKER = "--fisher kronecker"


def _split(options):
    """List the rows of a dataset whose classes are split into tasks."""
    alone = f"compare {options} --exemplars 0 --methods"
    replay = f"compare {options} --exemplars 10 --heads single --methods"
    return [
        f"{alone} vanilla --search-seeds 100 101 102",  # its seeds spread most
        f"{alone} ewc pi rwalk lwf",
        f"{alone} builtin --heads multi",
        f"{alone} rwalk {KRONECKER} --heads multi",
        f"{replay} vanilla ewc pi rwalk rwalk+lwf builtin lwf",
        f"{replay} icarl-hb1 icarl er-ace der++ gdumb",
        f"{replay} rwalk {KRONECKER}",
    ]


_PERMUTED = "compare --seeds 20 21 22 --search --exemplars 0 --methods"

# A trial on CIFAR-100 is short. Those of the CNN are on images of half the size.
_CIFAR = "run --bf16 --no-intransigence --tasks 10 --augment shift-flip"
_CNN = f"{_CIFAR} --search-steps 500 --seeds 20 21"
_SOLVED = f"{_CNN} --solved-head"
_REPLAY = f"{_CNN} --exemplars 25"
_PENALISED_REPLAY = f"{_REPLAY} --repeats 1"
_TWO_RATES = "--optimizer soap --search lr=0.001,0.002"  # a row adds what else varies
_RATES_AND_OPTIMIZERS = "--search lr=0.0005,0.001,0.002 optimizer=adam,soap"
_RESNET = f"{_CIFAR} --search-steps 300 --seeds 20 --model slim-resnet18 --lr 0.001"
SEARCHED_AT_HALF_SIZE = ["multi", "solved", "exemplars", "rivals"]

# By dataset, and then by part. No test seed is a seed of any search or study.
SEARCHES = {
    "mnist": {"mlp": _split("--seeds 20 21 22 23 24 --search")},
    # The digits have only 131 validation samples.
    "digits": {"mlp": _split("--seeds 20 21 22 23 24 --search-seeds 100 101")},
    "permuted-mnist": {
        "mlp": [
            f"{_PERMUTED} vanilla ewc pi rwalk builtin",
            f"{_PERMUTED} rwalk {KRONECKER}",
        ]
    },
    "cifar100": {
        "multi": [
            f"{_CNN} {KRONECKER} {_TWO_RATES} lambda=0.03,0.1,0.3",
            f"{_CNN} {_TWO_RATES} lambda=1,3,10",
            f"{_CNN} --method lwf --search lambda=0.3,1,3 optimizer=adam,soap",
        ],
        "solved": [
            f"{_SOLVED} {KRONECKER} {_TWO_RATES} lambda=0.1,0.3,1",
            f"{_SOLVED} --method vanilla {_RATES_AND_OPTIMIZERS}",
        ],
        "exemplars": [
            f"{_PENALISED_REPLAY} --method rwalk+lwf {_TWO_RATES} lambda=0.1,0.3,1",
            f"{_PENALISED_REPLAY} {_TWO_RATES} lambda=0.3,1,3",
            f"{_REPLAY} --method vanilla {_TWO_RATES} repeats=1,4,16",
        ],
        "rivals": [
            f"{_PENALISED_REPLAY} --method builtin {_TWO_RATES} lambda=0.1,0.3,1,3",
            f"{_REPLAY} --method er-ace {_RATES_AND_OPTIMIZERS}",
        ],
        "slim-resnet18": [
            f"{_RESNET} {KRONECKER} --search lambda=0.01,0.03,0.1",
            f"{_RESNET} --search lambda=0.3,1,3,10,30",
            f"{_RESNET} --solved-head {KRONECKER} --search lambda=0.01,0.03,0.1",
            f"{_RESNET} --exemplars 25 --repeats 1 --search lambda=0.3,1,3",
        ],
    },
}
