"""How the models of a plan that have a gpu_share fit on GPUs together."""

from collections.abc import Mapping
from itertools import accumulate

from pool.domain.desired import shares_fit


def most_engines(name: str, shares: Mapping[str, float]) -> int:
    """Returns the most engines that can be on one GPU with a replica of this model, counting that replica."""
    others = sorted(share for other, share in shares.items() if other != name)
    return sum(map(shares_fit, accumulate(others, initial=shares[name])))


def gpus_for(replicas: Mapping[str, int], shares: Mapping[str, float]) -> int:
    """Returns the GPUs that the replicas fill, the largest first. Two replicas of one model never share a GPU."""
    taken: list[float] = []
    for name in sorted(replicas, key=shares.__getitem__, reverse=True):
        roomy = [index for index, total in enumerate(taken) if shares_fit(total + shares[name])][: replicas[name]]
        for index in roomy:
            taken[index] += shares[name]
        taken += [shares[name]] * (replicas[name] - len(roomy))
    return len(taken)
