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

# A trial on CIFAR-100 is short, and each row has a grid of six.
_CNN = "run --seeds 20 21 --search-steps 500"
_REPLAY = f"{_CNN} --exemplars 25"
_RATES = "lr=0.001,0.002"
_BOTH_OPTIMIZERS = "optimizer=adam,soap"
_THREE_RATES = f"lr=0.0005,0.001,0.002 {_BOTH_OPTIMIZERS}"
# The ResNet's rows have three trials each, and no reference.
_RESNET = "run --seeds 20 --search-steps 300 --model slim-resnet18 --no-intransigence"

# By dataset, and then by model. No test seed is a seed of any search or study.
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
        "cnn": [
            f"{_CNN} {KRONECKER} --search lambda=0.03,0.1,0.3 {_RATES}",
            f"{_CNN} --search lambda=1,3,10 {_RATES}",
            f"{_CNN} --method lwf --search lambda=0.3,1,3 {_BOTH_OPTIMIZERS}",
            f"{_CNN} --solved-head {KRONECKER} --search lambda=0.03,0.1,0.3 {_RATES}",
            f"{_CNN} --solved-head --method vanilla --search {_THREE_RATES}",
            f"{_REPLAY} --method rwalk+lwf --search lambda=0.1,0.3,1 {_RATES}",
            f"{_REPLAY} --search lambda=0.3,1,3 {_RATES}",
            f"{_REPLAY} --method builtin --search lambda=0.1,0.3,1 {_RATES}",
            f"{_REPLAY} --method vanilla --search repeats=1,4,16 {_RATES}",
            f"{_CNN} --method er-ace --search {_THREE_RATES}",
        ],
        "slim-resnet18": [
            f"{_RESNET} {KRONECKER} --search lambda=0.01,0.03,0.1",
            f"{_RESNET} --search lambda=0.3,1,3",
            f"{_RESNET} --solved-head {KRONECKER} --search lambda=0.01,0.03,0.1",
            f"{_RESNET} --exemplars 25 --search lambda=0.3,1,3",
        ],
    },
}
