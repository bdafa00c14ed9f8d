"""Run the benchmarks and print Markdown tables. Run nothing else meanwhile."""

import argparse

from peers.mixtures import LIBRARIES
from suites import (
    best_maximum,
    calls,
    composed,
    first_call,
    gpu,
    gradient_steps,
    incomplete,
    iteration,
    latents,
    models,
    own_models,
    resources,
    search,
    selection,
    sequences,
    streams,
    toolkit,
)

SUITES = {
    "iteration": lambda options: iteration.report(options.peers, options.rows),
    "incomplete": lambda options: incomplete.report(options.rows),
    "baum-welch": lambda options: sequences.report_baum_welch(options.rows),
    "decoding": lambda options: sequences.report_decoding(options.rows),
    "kalman": lambda options: sequences.report_kalman(options.rows),
    "length": lambda options: sequences.report_length(),
    "factors": lambda options: latents.report_factors(options.rows),
    "variational": lambda options: latents.report_variational(options.rows),
    "selection": lambda options: selection.report(options.rows),
    "composed": lambda options: composed.report_peers(options.rows),
    "reference": lambda options: composed.report_reference(options.rows),
    "files": lambda options: streams.report_files(options.rows),
    "online": lambda options: streams.report_online(options.rows),
    "gpu": lambda options: gpu.report(options.rows),
    "calls": lambda options: calls.report(options.rows),
    "first": lambda options: first_call.report(options.rows),
    "eager": lambda options: models.report_overheads(options.rows),
    "scale": lambda options: resources.report_scale(),
    "acceleration": lambda options: toolkit.report_acceleration(),
    "best": lambda options: best_maximum.report_peers(options.rows),
    "default": lambda options: best_maximum.report_baseline(options.rows),
    "real": lambda options: search.report_real_data(options.rows),
    "clusters": lambda options: search.report_many_clusters(options.rows),
    "grid": lambda options: search.report_grid(options.rows),
    "gradients": lambda options: toolkit.report_gradients(),
    "own": lambda options: own_models.report_forms(options.rows),
    "marginal": lambda options: own_models.report_gradient_methods(options.rows),
    "steps": lambda options: gradient_steps.report(),
    "bootstrap": lambda options: toolkit.report_bootstrap(),
}

if __name__ == "__main__":
    peers = [name for name in LIBRARIES if name != "jaxem"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rows", nargs="+", type=int, help="problems to time, counted from 0")
    options = parser.parse_args()
    for name in options.suites:
        SUITES[name](options)
