"""The chart in the docs: gatepost's CPU for each kind of work, as a share of its peer's."""

from matplotlib import rcParams
from matplotlib.figure import Figure


def draw(results, path):
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gatepost", "font.size": 9})
    figure = Figure(figsize=(8, 0.6 * len(results) + 0.6), layout="constrained")
    axes, shares = figure.add_subplot(), []
    for row, costs in enumerate(results.values()):
        *_, theirs = costs.values()
        bars = zip(costs.items(), (-0.2, 0.2), ("#1f6feb", "#b6bcc4"), strict=True)
        for (name, cost), offset, colour in bars:
            shares.append(cost / theirs)
            bar = axes.barh(row + offset, cost / theirs, height=0.36, color=colour)
            axes.bar_label(bar, [f"{name}, {cost:,.0f} µs"], padding=4)
    axes.set_yticks(range(len(results)), list(results))
    axes.set(xlim=(0, max(shares) * 1.45), xticks=[0, 0.25, 0.5, 0.75, 1])
    axes.set_xlabel("Server CPU per request, where the peer's is 1. Shorter is better.")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
