"""The two int8 products of a CPU, on the layers of SmolLM2. It needs a processor with AVX2.

python benchmarks/products.py
"""

import timeit

import torch

from branchwise.engine.cpu.int8 import OneDnnProduct, PanelProduct
from branchwise.reports.tables import markdown

SHAPES = [(16384, 2048), (2048, 8192), (5120, 960), (960, 2560)]  # of the 1.7B, and of the 360M
ROWS = (1, 8, 64, 512)
WEIGHTS = 200_000_000  # too many for the processor's cache, as a model's are
REPEATS = 3


def rate(layers: list[OneDnnProduct | PanelProduct], rows: int, outputs: int, width: int) -> float:
    """Billions of operations a second, in the fastest pass through the layers."""
    inputs = torch.randint(256, (rows, width), dtype=torch.uint8)

    def one_pass() -> None:
        for layer in layers:
            layer(inputs)

    times = timeit.repeat(one_pass, number=1, repeat=REPEATS)
    return 2 * len(layers) * rows * outputs * width / min(times) / 1e9


def main() -> None:
    table = [["outputs", "width", "product", *(f"{rows} rows" for rows in ROWS)]]
    for outputs, width in SHAPES:
        weights = torch.randint(-63, 64, (outputs, width), dtype=torch.int8)
        for kind in (OneDnnProduct, PanelProduct):
            copies = range(WEIGHTS // weights.numel())
            layers = [kind(weights.clone(), torch.zeros(outputs)) for _ in copies]
            rates = (f"{rate(layers, rows, outputs, width):.0f}" for rows in ROWS)
            table.append([str(outputs), str(width), kind.__name__, *rates])
    print(markdown(table))


if __name__ == "__main__":
    main()
