"""Writes the program that main.cpp runs: python export.py average.pte"""

import sys
from pathlib import Path

import torch

from unclone.backends import lower

SIZE = 1024


class MovingAverage(torch.nn.Module):
    def forward(self, average: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        return average * 0.75 + sample * 0.25


def main(path: str) -> None:
    program = torch.export.export(MovingAverage(), (torch.zeros(SIZE), torch.zeros(SIZE)))
    # Strict: fail here if the input cannot be reused, since the caller counts on it.
    lowered = lower(program, donate=["average"], strict_donation=True)
    Path(path).write_bytes(lowered.buffer)
    for donation in lowered.report.donations:
        print(f"Input {donation.input} ({donation.name}) holds outputs {donation.outputs}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python export.py OUTPUT.pte")
    main(sys.argv[1])
