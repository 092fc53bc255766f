"""What whole fleets cost, emulated: sent directly, through keepwarm, and as the best requests written by hand."""

import argparse
import statistics

from tests.support.workloads import FLEETS, HISTORIES, Site, generate, price_of_learning, run

MODELS = ["claude-opus-5-6", "claude-sonnet-4-6"]


def saving_errors(workload, model, replicas, direct, kept):
    """How far the reported and the observed saving are from the true one, as shares of the direct bill."""
    observed = run(workload, model, replicas, observe=True).reported_saving
    return [(reported - (direct - kept.cost)) / direct for reported in (kept.reported_saving, observed)]


def named(only=""):
    for model in MODELS:
        print(f"{model:36} direct $  by hand  1 worker  3 replicas  x best  saving off  observe off")
        for name, workload in (FLEETS | HISTORIES).items():
            if only in name:
                direct, by_hand = run(workload, model, 0).cost, run(workload, model, by_hand=True).cost
                one, three = run(workload, model), run(workload, model, 3)
                off, observe_off = saving_errors(workload, model, 3, direct, three)
                print(
                    f"  {name:34} {direct:8.3f} {by_hand / direct:7.3f}x {one.cost / direct:8.3f}x "
                    f"{three.cost / direct:10.3f}x {max(one.cost, three.cost) / by_hand:6.2f}x "
                    f"{off:+11.1%} {observe_off:+12.1%}"
                )


def generated(seeds):
    results = []
    for seed in seeds:
        workload, model = generate(seed), MODELS[seed % 2]
        with Site(model, 0) as site:
            workload(site)
            direct, learning = site.bill().cost, price_of_learning(site)
        replicas = 1 + 2 * (seed % 3 == 0)
        kept = run(workload, model, replicas)
        error = max(saving_errors(workload, model, replicas, direct, kept), key=abs)
        results.append(
            (kept.cost / direct, kept.cost <= 1.02 * direct + learning, error, f"seed {seed}: {workload.about}")
        )
    ratios = [ratio for ratio, *_ in results]
    print(f"{len(results)} generated fleets: median {statistics.median(ratios):.3f}x direct, worst {max(ratios):.3f}x")
    print(f"  above 1.02x: {sum(ratio > 1.02 for ratio in ratios)}")
    print(f"  above that and one write of each distinct head: {sum(not kept for _, kept, *_ in results)}")
    print(f"  a reported or observed saving more than 5% of the bill off: {sum(abs(r[2]) > 0.05 for r in results)}")
    for ratio, _, error, about in sorted(results, reverse=True):
        if ratio > 1.02 or abs(error) > 0.05:
            print(f"  {ratio:.3f}x, saving {error:+.1%} off, {about}")


def main(fleets=300):
    print("All figures are emulated.")
    named()
    generated(range(fleets))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", type=int, default=300)
    main(parser.parse_args().fleets)
