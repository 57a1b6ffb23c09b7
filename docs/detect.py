"""torchvision's detectors as they are, from an image to boxes, scores and labels.

unclone lower detect.py:ssdlite -o FILE.pte
python detect.py FILE.pte IMAGE
"""

import sys

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.transforms import functional

from unclone.backends import Runner

# The file takes images of one size.
HEIGHT, WIDTH = 480, 640
Exportable = tuple[nn.Module, tuple[list[Tensor]]]


def _with_an_example(model: nn.Module) -> Exportable:
    return model.eval(), ([torch.rand(3, HEIGHT, WIDTH)],)


def ssdlite() -> Exportable:
    return _with_an_example(detection.ssdlite320_mobilenet_v3_large(weights="DEFAULT"))


def retinanet() -> Exportable:
    return _with_an_example(detection.retinanet_resnet50_fpn(weights="DEFAULT"))


def faster_rcnn() -> Exportable:
    return _with_an_example(detection.fasterrcnn_resnet50_fpn(weights="DEFAULT"))


def read_image(path: str) -> Tensor:
    return functional.to_tensor(Image.open(path).convert("RGB").resize((WIDTH, HEIGHT)))


def detect(runner: Runner, image: Tensor) -> dict[str, Tensor]:
    """A file's results have no names, and Faster R-CNN lists its labels before its scores."""
    boxes, second, third = runner(image)
    scores, labels = (second, third) if second.is_floating_point() else (third, second)
    return {"boxes": boxes, "scores": scores, "labels": labels}


def main(file: str, path: str) -> None:
    found = detect(Runner(file), read_image(path))
    for box, score, label in zip(found["boxes"], found["scores"], found["labels"], strict=True):
        print(f"{score:6.1%}  label {label}  {box.round().int().tolist()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
