"""Draws how many times faster snapreg is than each peer."""

from pathlib import Path

from matplotlib.figure import Figure

PATH = Path(__file__).parents[1] / "docs/images/benchmarks.png"
PEERS = {"etcd": "#2457c5", "Optuna": "#d9822b", "MLflow": "#3a9a6b"}


def draw(speedups):
    """`speedups[work][peer]` is the ratio."""
    works = [work for work, ratios in speedups.items() if ratios]
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for shift, (peer, colour) in enumerate(PEERS.items(), -1):
        places = {
            n + shift * 0.28: speedups[w][peer] for n, w in enumerate(works) if peer in speedups[w]
        }
        widths = [ratio - 1 for ratio in places.values()]
        bars = axes.barh(list(places), widths, 0.26, left=1, color=colour, label=peer)
        axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in places.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.15, 300), xlabel="snapreg's speed over the peer's (log scale)")
    axes.set_xticks([0.25, 0.5, 1, 2, 10, 100], ["0.25", "0.5", "1", "2", "10", "100"])
    axes.set_yticks(range(len(works)), works)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(PATH, dpi=100)
