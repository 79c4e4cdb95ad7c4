"""The rows of each tuned table, as rwalk-bench commands that search their settings.

Each grid is tried whole, and does not depend on the recipe that it chooses.
"""

KRONECKER = "--fisher kronecker"
_RATE_ALONE = "--search lr=3e-5,1e-4,3e-4,1e-3,3e-3,1e-2,3e-2"


def _grid(lowest, rates):
    """Four powers of ten for λ, at each of the rates."""
    strengths = ",".join(f"{lowest * 10**power:g}" for power in range(4))
    return f"--search lambda={strengths} lr={rates}"


def _split(rates, seeds_alone, seeds_replay):
    """Twelve trials of λ and the rate, or seven rates for a method that has no λ."""
    alone = f"compare --search-seeds {seeds_alone} --exemplars 0"
    replay = f"compare --search-seeds {seeds_replay} --exemplars 10 --heads single"
    return [
        f"{alone} --methods rwalk pi {_grid(0.01, rates)}",
        f"{alone} --methods ewc {_grid(1000, rates)}",
        f"{alone} --methods lwf {_grid(0.1, rates)}",
        f"{alone} --methods builtin --heads multi {_grid(0.01, rates)}",
        f"{alone} --methods rwalk --heads multi {KRONECKER} {_grid(0.001, rates)}",
        f"{replay} --methods vanilla icarl-hb1 icarl er-ace gdumb {_RATE_ALONE}",
        f"{replay} --methods rwalk builtin lwf der++ {_grid(0.01, rates)}",
        f"{replay} --methods ewc {_grid(1, rates)}",
        f"{replay} --methods pi {_grid(0.001, rates)}",
        f"{replay} --methods rwalk {KRONECKER} {_grid(0.001, rates)}",
    ]


def _permuted(rates):
    alone = "compare --exemplars 0 --methods"
    return [
        f"{alone} vanilla {_RATE_ALONE}",
        f"{alone} rwalk pi builtin {_grid(0.01, rates)}",
        f"{alone} rwalk {KRONECKER} {_grid(0.001, rates)}",
        f"{alone} ewc {_grid(10, rates)}",
    ]


# Without exemplars, Vanilla's seeds spread so widely that a trial needs three.
_VANILLA = (
    f"compare --exemplars 0 --methods vanilla {_RATE_ALONE} --search-seeds 100 101 102"
)
# With exemplars, the settings differ by less than the seeds do.
_MNIST = _split("1e-3,3e-3,1e-2", "100", "100 101")
# The digits have only 131 validation samples.
_DIGITS = _split("3e-3,1e-2,3e-2", "100 101 102", "100 101 102")

# Each command has the test seeds of its rows. No setting was chosen on those.
SEARCHES = {
    "mnist": dict.fromkeys([_VANILLA, *_MNIST], "10 11 12 13 14"),
    "digits": dict.fromkeys([_VANILLA, *_DIGITS], "10 11 12 13 14"),
    "permuted-mnist": dict.fromkeys(_permuted("1e-3,3e-3"), "10 11 12"),
}
